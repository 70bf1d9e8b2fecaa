#!/guest/busybox sh
# The guest's first process. Its root is the host's, read-only, with all changes kept in memory.
set -e
/guest/busybox mkdir -p /bin /host /layer /changes /guest-root
/guest/busybox --install -s /bin
export PATH=/bin

for module in /modules/*; do
    insmod "$module"
done
for share in host layer; do
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 $share /$share
done
mount -t tmpfs -o mode=755 changes /changes
mkdir /changes/files /changes/work
mount -t overlay -o lowerdir=/layer:/host,upperdir=/changes/files,workdir=/changes/work \
    root /guest-root

cd /guest-root
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 run run
mount -t devtmpfs dev dev
mkdir dev/pts dev/shm
mount -t devpts -o ptmxmode=666 devpts dev/pts
mount -t tmpfs shm dev/shm

# As udev would. Opening one of these two devices loads its module, unless that is built in.
[ -e dev/fuse ] || mknod dev/fuse c 10 229
[ -e dev/loop-control ] || mknod -m 660 dev/loop-control c 10 237
chmod 666 dev/fuse
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr

hostname guest
rm -f etc/hosts
echo '127.0.0.1 localhost guest' >etc/hosts
ip link set lo up

cp -a /guest run/
exec switch_root . /run/guest/busybox sh /run/guest/supervise
