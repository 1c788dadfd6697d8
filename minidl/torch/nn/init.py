"""`torch.nn.init`."""

from minidl.autograd.modes import no_grad
from minidl.modules import init
from minidl.torch._indexing import writing_through
from minidl.torch._spelling import adapted, exported, publish

_FUNCTIONS = exported(init, adapted)
_FUNCTIONS |= {name: no_grad()(writing_through(one)) for name, one in _FUNCTIONS.items() if name.endswith("_")}

publish(
    __name__,
    **_FUNCTIONS | {name.rstrip("_"): one for name, one in _FUNCTIONS.items()},  # Old programs leave out the "_".
    _calculate_fan_in_and_fan_out=lambda tensor: tuple(init._fans(tensor).values()),
    _calculate_correct_fan=lambda tensor, mode: init._fans(tensor)[mode],
)
