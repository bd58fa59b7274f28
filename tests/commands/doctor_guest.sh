#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# usage: doctor_guest.sh GMM SIGNED_MODULE
# Takes a guest through each state of the module and its node. Prints "NAME JSON" for each,
# and test_doctor_module.py judges those. Signatures come last: they cannot be turned off again.
set -eu
[ "${GMM_GUEST-}" ] || { echo "this is only for scripts/guest" >&2 && exit 2; }
gmm=$1 signed=$2 modules=/lib/modules/$(uname -r)

# see NAME [WRAPPER...]
see() {
	printf '%s ' "$1"
	shift
	"$@" "$gmm" doctor --json
}

# Pastes the first command of the report, as root.
mend() {
	"$@" "$gmm" doctor | awk '/^      [^ ]/ && !n++ { on = 1 } on; on && !/\\$/ { on = 0 }' >/tmp/mend
	sh -ec 'sudo() { "$@"; }; . /tmp/mend'
}

# What the kernel itself says to the module, beside what doctor said it would.
try() {
	printf '%s "%s"\n' "$1" "$(/sbin/insmod "$modules/updates/gmm.ko" 2>&1)"
}

# install_module DIR FILE
install_module() {
	mkdir -p "$1/updates"
	cp "$2" "$1/updates/gmm.ko"
	/sbin/depmod "${1##*/}" 2>/dev/null
}

user() {
	/usr/bin/setpriv --reuid 61001 --regid 61001 --clear-groups "$@"
}

denied() {
	sh -c 'echo $$ >/tmp/devices/jail/tasks && exec "$@"' - "$@"
}

# The tree may be in a private home.
chmod -R a+rX "$(dirname "$gmm")/.."
folder=$(dirname "$gmm")
while [ "$folder" != / ]; do
	chmod a+rx "$folder"
	folder=$(dirname "$folder")
done
number=$(tr : ' ' </sys/class/misc/gmm/dev)

see loaded user
chmod 600 /dev/gmm
see mode user
mend user
see mode-mended user

rm /dev/gmm
see no-node-in-container env container=podman
see no-node
mknod /dev/gmm c 10 254
see wrong-node
mend
see node-mended user

mount -o remount,nodev /dev
see nodev
mount -o remount,dev /dev

mkdir /tmp/devices
mount -t cgroup -o devices devices /tmp/devices
mkdir /tmp/devices/jail
echo "c $(cat /sys/class/misc/gmm/dev) rwm" >/tmp/devices/jail/devices.deny
see cgroup denied

# A /dev that a user namespace has mounted, in which the host's root makes the node.
mkfifo /tmp/mounted /tmp/made
# shellcheck disable=SC2016
unshare -Urm sh -ec 'mount -t tmpfs none /dev; echo >/tmp/mounted; read -r _ </tmp/made
	printf "user-namespace "; exec "$0" doctor --json' "$gmm" &
read -r _ </tmp/mounted
# shellcheck disable=SC2086
mknod -m 666 "/proc/$!/root/dev/gmm" c $number
echo >/tmp/made
wait $!

rmmod gmm
rm -f /dev/gmm
see not-installed user
install_module /lib/modules/5.0.0-old "$GMM_GUEST_MODULE"
see other-kernel user
install_module "$modules" "$GMM_GUEST_MODULE"
see not-loaded user
echo "loaded-by-doctor $(grep -c '^gmm ' /proc/modules)"
PATH=/sbin:$PATH mend
see load-mended user
rmmod gmm

sed "s/vermagic=./vermagic=0/" "$GMM_GUEST_MODULE" >"$modules/updates/gmm.ko"
see vermagic user

install_module "$modules" "$GMM_GUEST_MODULE"
mount -t securityfs none /sys/kernel/security
echo integrity >/sys/kernel/security/lockdown
see lockdown user
try lockdown-insmod
echo 1 >/sys/module/module/parameters/sig_enforce
see sig_enforce user
try sig_enforce-insmod
install_module "$modules" "$signed"
see unknown-key
see unknown-key-as-user user
try unknown-key-insmod
# No key can be enrolled here, so the list only says that it has been.
sed 's/ asymmetri .*/ asymmetri Stranger: 0123/' /proc/keys >/tmp/keys
mount --bind /tmp/keys /proc/keys
see listed-key
