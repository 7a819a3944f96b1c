#!/bin/sh
# Names each system package that the build needs and this machine lacks.
python=${PYTHON:-python3}
status=0
lacks() {
  echo "Missing: $1. Install $2 (Debian, Ubuntu) or $3 (Fedora, RHEL)." >&2
  status=1
}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
  lacks "Python 3.11 or newer (name one with PYTHON=...)" python3 python3.11
else
  "$python" -c 'import ensurepip, venv' 2>/dev/null ||
    lacks "Python's venv module" python3-venv python3-pip
  test -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ||
    lacks "Python's headers" python3-dev python3-devel
fi
echo '#include <span>' | "${CXX:-g++}" -std=c++20 -x c++ -fsyntax-only - 2>/dev/null ||
  lacks "a C++20 compiler" g++ gcc-c++
exit $status
