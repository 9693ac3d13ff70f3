"""`torch.compile(model, backend="hilo")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from hilo.errors import ArgumentError
from hilo.passes.collector import collector_paused


@collector_paused()
def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The one option is `freeze`, a promise that parameters and buffers no longer change. `mode` changes nothing."""
    # Imported with the collector paused: with torch and a model in memory, its searches take longer than the imports.
    from hilo.frontends.torch import private
    from hilo.frontends.torch.distributed.dtensor import has_dtensors
    from hilo.frontends.torch.dynamo.compiled import CompiledGraph
    from hilo.frontends.torch.dynamo.graph import Graph

    if unknown := set(options or ()) - {"freeze"}:
        raise ArgumentError(f"hilo has no option {min(unknown)!r}.", hint="Its one option is 'freeze'.")
    freeze = (options or {}).get("freeze", False)
    if not isinstance(freeze, bool):
        raise ArgumentError(f"The option 'freeze' must be True or False, not {freeze!r}.")
    if any(isinstance(x, Tensor) and x.device.type == "hilo" for x in example_inputs):
        return module.forward  # The device records and compiles it, with whatever comes before and after.
    if has_dtensors(module):
        return private.through_aot_autograd(module, example_inputs, lambda plain: compile_graph(plain, ()))
    return CompiledGraph(Graph(module, freeze)).__call__
