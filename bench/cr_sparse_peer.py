"""Time cr-sparse's BSBL-BO. `bench.blocks` runs this in the peer's own environment."""

import sys
import time

import jax
import numpy as np
from cr.sparse.block import bsbl

# Its fastest setting on a CPU.
jax.config.update("jax_enable_x64", True)
problems = np.load(sys.argv[1])
size, means, times = int(problems["size"]), [], []
for dictionary, data, noise in zip(
    *map(problems.get, ("dictionary", "data", "noise")), strict=True
):
    told = bsbl.bsbl_bo_options(data, learn_lambda=0, lambda_val=float(noise))
    options = told if noise else bsbl.bsbl_bo_options(data)
    start = time.perf_counter()
    means.append(np.asarray(bsbl.bsbl_bo_jit(dictionary, data, size, options).x))
    times.append(time.perf_counter() - start)
np.savez(sys.argv[2], means=means, seconds=np.median(times[1:]))
