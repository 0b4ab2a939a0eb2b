"""Where the releases of XLA that CI runs really differ."""

import jax

# It no longer rewrites `sqrt(x * x)`, `exp(a) * exp(b)` or `log(exp(x))`, counts a loop whose
# counter wraps round correctly, partitions an FFT, writes shardings by mesh axis, and has a
# simplifier of its own for GPUs.
SINCE_0_12 = jax.__version_info__ >= (0, 12)
# It orders a read before an update in place, where it used to copy the array.
ORDERS_READS = jax.__version_info__ >= (0, 12, 2)
