"""Core ATen is the set of operators to which torch promises to reduce all others."""

import torch

from hilo.frontends.torch import private
from hilo.frontends.torch.recording.operators import operator_of


def test_all_of_it_lowers_unless_a_shape_depends_on_data():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    core = [operator_of(overload) for overload in map(private.aten_operator, names) if torch.Tag.core in overload.tags]
    computing = [x.functional if x.outs else x for x in core if not (x.is_view or x.is_query or x.implicit_kernel)]
    assert len(computing) > 150
    assert [x.name for x in computing if not x.lowered] == ["aten.nonzero.default"]
