#!/bin/bash
# usage: epilog.sh FOLDER...
# For Slurm's Epilog, on every node: takes down what a Stoker job left when Slurm gave it too little time.
# Name the folders that the site config lets Stoker work in. Only their stoker-JOBID-* subfolders are touched,
# and nothing that the job wrote is trusted. It always exits 0, since a failed epilog drains the node.
shopt -s nullglob
[[ ${SLURM_JOB_ID:-} =~ ^[1-9][0-9]*$ ]] || exit 0
random='[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]'

# beeond runs what a status file lists, so it must be one that beeond itself, as root, wrote.
for status in /var/tmp/beeond.stoker-"$SLURM_JOB_ID"-$random; do
    if [ -O "$status" ] && [ ! -L "$status" ]; then
        timeout 300 beeond stoplocal -i "$status" -d -c
    fi
done
# A daemon enters that file only once it has started, so a start that was cut off leaves one out.
daemons="^[^ ]*beegfs-(mgmtd|meta|storage|helperd) .*/stoker-$SLURM_JOB_ID-$random/"
if pkill -f "$daemons"; then
    for _ in {1..100}; do if pgrep -f "$daemons" >/dev/null; then sleep 0.1; else break; fi; done
    pkill -KILL -f "$daemons"
fi

mounts_in() {
    local mountpoint
    while read -r _ mountpoint _; do
        mountpoint=$(printf '%b' "${mountpoint//\\/\\0}")
        case $mountpoint/ in "$1"/*) printf '%s\0' "$mountpoint" ;; esac
    done </proc/self/mounts
}

for parent in "$@"; do
    parent=$(realpath -e -- "$parent") || continue
    # shellcheck disable=SC2231 # $random is a pattern
    for folder in "$parent"/stoker-"$SLURM_JOB_ID"-$random*; do
        [ ! -L "$folder" ] || continue
        mounts_in "$folder" | sort -rz | xargs -0 -r -n 1 umount --lazy --no-canonicalize --
        if [ "$(mounts_in "$folder" | wc -c)" = 0 ]; then
            timeout 300 rm -rf --one-file-system -- "$folder"
        fi
    done
done
exit 0
