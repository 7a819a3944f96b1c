#!/usr/bin/env bash
# softroce.sh COMMAND [ARG...]
#
# Runs a command on real verbs where there is no RDMA card: Debian's kernel in QEMU, with the
# Soft-RoCE device rxe0 and no network. The guest sees this machine's files read-only, and starts in
# the current folder. It shows behaviour, not speed.
set -euo pipefail
cache=${XDG_CACHE_HOME:-$HOME/.cache}/pdxfer/softroce

missing=()
for package in qemu-system-x86 kmod cpio iproute2 ibverbs-providers; do
  dpkg -s "$package" >/dev/null 2>&1 || missing+=("$package")
done
if ((${#missing[@]})); then
  echo "Soft-RoCE needs Debian on x86-64, and: apt-get install ${missing[*]}" >&2
  exit 1
fi

build_guest() {
  local kernel version module file
  kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}') || true
  if [ -z "$kernel" ]; then
    echo "apt does not know linux-image-amd64. Run: apt-get update" >&2
    exit 1
  fi
  rm -rf "$cache" && mkdir -p "$cache"/initrd/{bin,mods,host,proc} && cd "$cache"
  apt-get download -qq busybox-static "$kernel"
  for file in ./*.deb; do dpkg-deb -x "$file" root; done
  version=$(ls root/lib/modules)
  depmod -b root "$version"
  cp root/bin/busybox initrd/bin/
  for module in virtio_pci 9pnet_virtio 9p crc32_generic dummy ib_uverbs rdma_ucm rdma_rxe; do
    modprobe -d "$cache/root" -S "$version" --show-depends "$module"
  done | awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r file; do
    cp "$file" initrd/mods/ && basename "$file"
  done >initrd/mods/order
  cat >initrd/init <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
for module in $(cat /mods/order); do insmod "/mods/$module"; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run
mkdir -p /host/dev/shm /host/run/job
mount -t tmpfs shm /host/dev/shm
mount -t 9p -o $options job /host/run/job
ln -s /proc/self/fd /host/dev/fd
chroot /host /bin/bash /run/job/run.sh
echo $? >/host/run/job/status
sync
poweroff -f
INIT
  chmod +x initrd/init
  mv root/boot/vmlinuz-* vmlinuz
  (cd initrd && find . | cpio -o -H newc --quiet) >initrd.part
  rm -rf root initrd ./*.deb
  mv initrd.part initrd.img
}

[ -s "$cache/initrd.img" ] || (build_guest)
job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
cat >"$job/run.sh" <<RUN
export PATH=$(printf %q "$PATH") HOME=/run TMPDIR=/run PYTHONDONTWRITEBYTECODE=1
ulimit -l unlimited
ip link set lo up
ip link add d0 type dummy && ip addr add 127.77.0.1/32 dev d0 && ip link set d0 up
rdma link add rxe0 type rxe netdev d0
cd $(printf %q "$PWD") && $(printf '%q ' "$@")
RUN
timeout --foreground "${SOFTROCE_SECONDS:-3600}" qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4G \
  -nic none -display none -vga none -monitor none -serial stdio -no-reboot \
  -kernel "$cache/vmlinuz" -initrd "$cache/initrd.img" \
  -append "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check" \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  -virtfs local,path="$job",mount_tag=job,security_model=none </dev/null
exit "$(cat "$job/status" 2>/dev/null || echo 99)"
