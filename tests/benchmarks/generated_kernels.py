"""Reads the Triton kernels in Inductor's code."""

import ast
import importlib.util
import re
import tempfile
from collections import defaultdict
from typing import NamedTuple

_AXES = ("xindex", "yindex", "zindex", "r0_index")
_ONE_BYTE = ("*fp8", "*u8", "*i8")
# An access with a stride below this counts as running along the axis, as over alternating columns.
_FAR = 16


class Kernel(NamedTuple):
    name: str
    source: str

    @property
    def stores_bytes(self):
        return bool(self._byte_stores())

    @property
    def transposes_bytes(self):
        """Whether it stores single bytes along no axis, or along one that it does not read along."""
        for store in map(self._strides, self._byte_stores()):
            loads = [self._strides(address) for address in self._addresses("load")]
            # Scales stand still along some axis.
            matrices = [load for load in loads if all(load[axis] for axis in _AXES if store[axis])]
            if not any(store[axis] == 1 and all(load[axis] < _FAR for load in matrices) for axis in _AXES):
                return True
        return False

    @property
    def has_nan_propagating_extremum(self):
        """In its sm90 build, at one plausible block size."""
        import triton
        from triton.backends.compiler import GPUTarget

        signature = self._metadata("signature")
        blocks = {
            name: 1 if name == "NUM_STAGES" else 16 for name in signature if signature[name] == "constexpr"
        }
        source = re.sub(r"@triton_heuristics\..*?(?=@triton\.jit)", "", self.source, flags=re.S)
        with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
            file.write(source.replace("triton_helpers.set_driver_to_gpu()", ""))
            file.flush()
            spec = importlib.util.spec_from_file_location(self.name, file.name)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            constants = blocks | self._metadata("constants")
            kernel = triton.compiler.ASTSource(getattr(module, self.name), signature, constants)
            ptx = triton.compile(kernel, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
        return re.search(r"\bm(ax|in)(\.\w+)*\.NaN", ptx) is not None

    def _metadata(self, key):
        return ast.literal_eval(re.search(rf"'{key}': (\{{.*?\}})", self.source)[1])

    def _byte_stores(self):
        signature = self._metadata("signature")
        return [a for a in self._addresses("store") if signature[a.split()[0]].startswith(_ONE_BYTE)]

    def _addresses(self, access):
        calls = [node for node in ast.walk(ast.parse(self.source)) if isinstance(node, ast.Call)]
        return [ast.unparse(call.args[0]) for call in calls if ast.unparse(call.func) == f"tl.{access}"]

    def _strides(self, address):
        """How far `address` moves with one step along each axis."""
        # A constant or a broadcast index is wrapped in a call of Triton's.
        address = re.sub(r"tl\.full\(\[.*?\], (\d+), tl\.\w+\)", r"\1", address)
        address = re.sub(r"tl\.broadcast_to\((.*), \[.*?\]\)|\.broadcast_to\(.*?\)", r"\1", address)

        def at(position):
            values = defaultdict(int, position)
            for name, expression in re.findall(r"^\s+([xyz]\d+|r0_\d+) = (.*)", self.source, re.M):
                values[name] = eval(expression, {}, values)
            return eval(address, {}, values)

        return {axis: abs(at({axis: 1}) - at({})) for axis in _AXES}


def kernels_of(compiled):
    code = compiled.forward.code + compiled.backward.code
    return [
        Kernel(*found) for found in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.S)
    ]
