#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# usage: rcache_guest.sh BUILD MODULES RDMA
# In a guest: the registration cache's examples, on io_uring and on soft-RoCE. Prints TAP.
set -e
examples=$1/examples failed=0

for module in "$2"/*; do
	insmod "$module"
done
ip link set lo up
ip link add roce type dummy
ip address add 192.0.2.1/24 dev roce
ip link set roce up
"$3" link add rxe0 type rxe netdev roce
chmod 666 /dev/infiniband/*
echo 'nobody:x:65534:65534::/:/bin/sh' >/tmp/passwd
mkdir -p /etc && cp /tmp/passwd /etc

# expect NAME OUTPUT COMMAND...
expect() {
	name=$1 wanted=$2
	shift 2
	output=$("$@" 2>&1 | grep -v '^libibverbs: Warning') || :
	echo "$output" | sed 's/^/# /'
	if [ "$output" = "400 messages, $wanted" ]; then
		echo "ok 1 $name"
	else
		echo "not ok 1 $name" && failed=1
	fi
}

for kind in io_uring verbs; do
	program=$examples/rcache_$kind
	expect "$kind: the new bytes arrive" "0 wrong, 100 registrations" "$program"
	expect "$kind: and under RLIMIT_MEMLOCK" "0 wrong, 100 registrations" su nobody -c "$program"
	# The first buffer's last message is also what the 255th has.
	expect "$kind: a cache keyed on the address fails" "395 wrong, 1 registrations" \
		"$program" --by-address
done
mv /dev/gmm /dev/gmm.hidden
for kind in io_uring verbs; do
	expect "$kind: without the module nothing is kept" \
		"0 wrong, 400 registrations; without gmm.ko nothing is cached" "$examples/rcache_$kind"
done
exit $failed
