"""Run by the tests in a process of its own: sharded calls against plain ones.

With the arguments PORT and RANK it is one of two processes.
"""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import invprob as ip
from cases.benchmarks.models import lattice

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_disable_most_optimizations", True)  # Compiling is nearly all the work.
jax.config.update("jax_num_cpu_devices", 2 if sys.argv[1:] else 4)
if sys.argv[1:]:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)


def check(call, value, kind=AxisType.Auto):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,))
    sharding = NamedSharding(mesh, P("devices"))
    result = call(jax.make_array_from_callback(value.shape, sharding, value.__getitem__))
    expected = np.asarray(call(value))
    for shard in result.addressable_shards:
        np.testing.assert_allclose(shard.data, expected[shard.index], rtol=1e-12, atol=1e-15)
    return result


rng = np.random.default_rng(0)
large, p = ip.Generator(lattice(40, 50)), rng.random(2000)
small = ip.Generator.from_rates(rng.random((3, 3)))
spread = check(lambda p: ip.forward(large, p, 0.5), p)
assert not spread.sharding.is_fully_replicated
check(lambda p: ip.forward(large, p, 5e6), p)
check(lambda t: ip.transition(small, t), rng.random(8))
if not sys.argv[1:]:
    check(lambda t: ip.forward(large, p, t), rng.random(4), AxisType.Explicit)
print("same")
