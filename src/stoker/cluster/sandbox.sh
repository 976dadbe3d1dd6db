#!/bin/bash
# usage: sandbox.sh NODES COMMAND...
# This is process 1 of the sandbox. It starts Slurm, runs the command, and waits for the jobs that it submitted.
# Slurm runs with no authentication, so this must stay inside the network namespace that sandbox.py makes.
set -eu
[ $$ = 1 ] || { echo "Run this through 'stoker sandbox'." >&2; exit 2; }
dir=$STOKER_SANDBOX count=$1
shift
mapfile -t nodes < <(seq --format=n%g "$count")
export SLURM_CONF=$dir/slurm.conf
mkdir -p "$dir"/{state,dev,local,shared,shm,var/tmp}
mount -t tmpfs shm "$dir/shm"  # before the nodes get mounts of their own

ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # getaddrinfo wants an address other than 127.0.0.1
echo "127.0.0.1 localhost $(hostname) ${nodes[*]}" >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts

cat >"$SLURM_CONF" <<CONF
ClusterName=sandbox
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
TmpFS=$dir/tmp-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=15
Epilog=$dir/epilog
GresTypes=gpu
NodeName=DEFAULT CPUs=64 RealMemory=512000 Gres=gpu:8 Feature=beeond
$(for node in "${nodes[@]}"; do echo "NodeName=$node NodeAddr=127.0.0.1 Port=$((26817 + ${node#n}))"; done)
PartitionName=gpu Nodes=ALL Default=YES
CONF
for gpu in {0..7}; do ln -s /dev/null "$dir/dev/gpu$gpu"; done
echo "Name=gpu File=$dir/dev/gpu[0-7]" >"$dir/gres.conf"
echo "CgroupPlugin=cgroup/v1" >"$dir/cgroup.conf"
# This is the shipped epilog, changed to look for status files where the stand-in beeond keeps them.
sed "s|/var/tmp/|$dir/var/tmp/|" "${0%/*}/../shipped/env/epilog.sh" >"$dir/epilog.sh"
printf '#!/bin/bash\nPATH=%q STOKER_SANDBOX=%q exec bash %q %q %q\n' \
    "$PATH" "$dir" "$dir/epilog.sh" "$dir/local" "$dir/shared" >"$dir/epilog"
chmod +x "$dir/epilog"

slurmctld -c
for node in "${nodes[@]}"; do
    mkdir "$dir"/{spool,tmp,local}-"$node"
    # Each node gets its own host name, its own mounts and its own disk at local/.
    # shellcheck disable=SC2016
    unshare --uts --mount sh -ec '
        python3 -c "import socket, sys; socket.sethostname(sys.argv[1])" "$1"
        mount --bind "$2/local-$1" "$2/local"
        exec slurmd -N "$1"' - "$node" "$dir"
done
until [ "$(sinfo --noheader --states=idle --format=%D)" = "$count" ]; do
    [ $SECONDS -lt $((60 + count)) ] || { echo "The sandbox's Slurm did not start:" >&2; tail "$dir"/*.log >&2; exit 1; }
    sleep 0.1
done

export OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_pml=ob1 OMPI_MCA_mpi_yield_when_idle=1
export OMPI_MCA_plm=^rsh  # that launcher would need ssh
# Open MPI names its shared memory and its folders by host, job and process, and those are the same in every sandbox.
export OMPI_MCA_{btl_vader_backing_directory,btl_sm_backing_directory,orte_tmpdir_base}="$dir/shm"
"$@"
while squeue --noheader --format='%T %r' | grep -qE '^(RUNNING|COMPLETING)|^PENDING (None|Resources|Priority|Dependency)$'; do
    sleep 0.2
done
