"""Compile a base-size model's kernels for a compute capability, without a GPU, and print resource usage.

python -m tests.ops.compile_kernels 90
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from mcbert_ray.ops.backend import use_backends
from mcbert_ray.ops.verification import OPERATIONS, CaseInputs, KernelShape

KERNEL_SHAPES = {
    torch.float16: KernelShape(768, 3072, 12, 32768, has_dropout=True),
    torch.bfloat16: KernelShape(768, 2048, 12, 30522, window_radius=24, has_bias=False),
}
MAX_SHARED_MEMORY_BYTES = 99 * 1024  # per block on sm_86 and sm_89, the lowest limit since Ampere


def compile_launch(kernel, arguments, keywords, compute_capability):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    arguments_by_name = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments_by_name[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        is_multiple_of_16 = isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize
        if isinstance(value, torch.Tensor) or is_multiple_of_16:
            attributes[index,] = [["tt.divisibility", 16]]
    return triton.compile(
        ASTSource(kernel, signature, constants, attributes),
        GPUTarget("cuda", compute_capability, 32),
        options,
    )


def format_resource_usage(compiled_kernel):
    with tempfile.NamedTemporaryFile() as cubin_file:
        cubin_file.write(compiled_kernel.asm["cubin"])
        cubin_file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin_file.name], text=True
        )
    return f"{re.search(r'REG:.*?STACK:[0-9]+', usage)[0]} SHARED:{compiled_kernel.metadata.shared}"


def main(compute_capability):
    launches = []
    JITFunction.run = lambda kernel, *arguments, grid, warmup, **keywords: launches.append(
        (kernel, arguments, keywords)
    )
    for operation_name, operation in OPERATIONS.items():
        for dtype, shape in KERNEL_SHAPES.items() if "triton" in operation.backends else ():
            launches.clear()
            with use_backends({operation_name: "triton"}):
                operation.run_case(CaseInputs(shape, dtype, torch.device("cpu"), is_reference=False))
            for kernel, *launch in {launch[0].__name__: launch for launch in launches}.values():
                compiled_kernel = compile_launch(kernel, *launch, compute_capability)
                assert compiled_kernel.metadata.shared <= MAX_SHARED_MEMORY_BYTES
                print(
                    operation_name, kernel.__name__, dtype, format_resource_usage(compiled_kernel), flush=True
                )


if __name__ == "__main__":
    main(int(sys.argv[1]))
