"""Debian's SLURM on the hosts. The first is its controller, and all three run jobs."""

from tests.hosts.network import eventually, require

_CONFIG = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={disk}/munge.socket
StateSaveLocation={disk}/state
SlurmdSpoolDir={disk}/spool
SlurmctldPidFile={disk}/slurmctld.pid
SlurmdPidFile={disk}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={nodes} CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def start(network):
    """Returns the environment that SLURM's commands need."""
    require("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "sinfo")
    first = network.hosts[0]
    disk, key, config = first.disk, network.shared / "munge.key", network.shared / "slurm.conf"
    nodes = ",".join(host.name for host in network.hosts)
    config.write_text(_CONFIG.format(controller=first.name, disk=disk, nodes=nodes))
    environment = {"SLURM_CONF": str(config)}
    first.run("mungekey", "--create", f"--keyfile={key}")
    for host in network.hosts:
        host.run("mkdir", disk / "state", disk / "spool")
        files = [f"--{kind}-file={disk}/munge.{kind}" for kind in ("pid", "log", "seed")]
        host.run("munged", "--force", f"--key-file={key}", f"--socket={disk}/munge.socket", *files)
    first.start("slurmctld", "-D", **environment)
    for host in network.hosts:
        host.start("slurmd", "-D", **environment)

    def idle():
        return first.run("sinfo", "--noheader", "--format=%D %T", **environment).strip() == "3 idle"

    eventually(idle, "SLURM's nodes")
    return environment
