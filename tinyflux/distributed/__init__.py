"""Data-parallel training: one process for each rank, started by `mpiexec` or `srun`."""

from tinyflux.distributed.collectives import all_reduce, barrier, broadcast, gather
from tinyflux.distributed.gradients import DataParallel
from tinyflux.distributed.normalization import SyncBatchNorm, sync_batchnorm
from tinyflux.distributed.sharding import shard
from tinyflux.distributed.world import device, init, local_rank, rank, size
