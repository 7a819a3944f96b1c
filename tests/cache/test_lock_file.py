import fcntl
import multiprocessing
import os

from pdxfer.cache.lock_file import LockFile


def lock(file):
    return file.try_lock_byte(3, fcntl.F_WRLCK)


def test_a_lock_ends_with_its_process_though_a_forked_child_lives_on(tmp_path):
    (path := tmp_path / "lock").touch()
    here, there = multiprocessing.Pipe()
    if not (parent := os.fork()):
        try:
            here.close()
            locked = lock(LockFile(path))
            if not os.fork():
                there.send(locked)
                there.poll(60)
        finally:
            os._exit(0)
    with here, LockFile(path) as first, LockFile(path) as second:
        assert here.recv()
        os.waitpid(parent, 0)
        assert lock(first)
        assert not lock(second)
