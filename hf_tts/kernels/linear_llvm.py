"""The machine code of `linear_cpu.multiply_jit`, which llvmlite generates in this process in about 0.1 s.

The kernel computes `output[m, n] = dot(input[m], weight[n])`, with float32 inputs, sums and outputs. It converts
the weights in registers, so a few input rows cost one read of them. Each dot product is summed in the same order,
whatever the number of input rows or threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import binding, ir

_VECTOR_SIZE = 8  # float32 values in an AVX2 register
# A tile uses AVX2's 16 registers: 12 accumulators, 3 weight vectors and 1 input vector.
_TILE_INPUT_ROWS, _TILE_WEIGHT_ROWS = 4, 3
_BLOCK_WEIGHT_ROWS = 12  # stay in the L2 cache while all input rows are multiplied by them
_CACHE_LINE_BYTES = 64

_INDEX, _INT32, _FLOAT, _POINTER = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.PointerType()
_VECTOR = ir.VectorType(_FLOAT, _VECTOR_SIZE)
_ELEMENT_TYPES = {torch.bfloat16: ir.IntType(16), torch.float16: ir.HalfType(), torch.float32: _FLOAT}


class CompiledKernel:
    """`address` is that of a C function `void(int64_t begin, int64_t end, void *arguments)`, valid while this lives.

    It computes the output columns from `begin` to `end`, of which there must be at least one. `arguments` is six 64-bit
    values: the addresses of the input, weight and output, then the positive `num_rows`, `out_features` and
    `in_features`. All three matrices are contiguous, and `in_features` is a multiple of 8.
    """

    def __init__(self, weight_dtype: torch.dtype) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        # The first CPU with AVX2, FMA and F16C.
        machine = binding.Target.from_default_triple().create_target_machine(cpu="haswell", jit=True)
        module = binding.parse_assembly(str(_KernelBuilder(weight_dtype).module))
        pass_builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
        pass_builder.getModulePassManager().run(module, pass_builder)
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("linear")


class _KernelBuilder(ir.IRBuilder):
    """Emits the kernel's LLVM IR into `module`. Python's loops are unrolled, and `_emit_loop` is a run-time loop."""

    def __init__(self, weight_dtype: torch.dtype) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [_INDEX, _INDEX, _POINTER]), "linear")
        super().__init__(function.append_basic_block())
        self._dtype, self._element_type = weight_dtype, _ELEMENT_TYPES[weight_dtype]
        begin, end, arguments = function.args
        self._input, self._weight, self._output, num_rows, self._out_features, self._in_features = (
            self.load(self.gep(arguments, [_INDEX(index)], source_etype=_INDEX), typ=field_type)
            for index, field_type in enumerate([_POINTER] * 3 + [_INDEX] * 3)
        )
        self._sums = [[self.alloca(_VECTOR) for _ in range(_TILE_WEIGHT_ROWS)] for _ in range(_TILE_INPUT_ROWS)]
        with (
            self._emit_loop(begin, end, _BLOCK_WEIGHT_ROWS) as block_start,
            self._emit_loop(_INDEX(0), num_rows, _TILE_INPUT_ROWS) as first_row,
        ):
            block_end = self._emit_min(self.add(block_start, _INDEX(_BLOCK_WEIGHT_ROWS)), end)
            tile_size = self._emit_min(self.sub(num_rows, first_row), _INDEX(_TILE_INPUT_ROWS))
            for row_count in range(1, _TILE_INPUT_ROWS + 1):
                with (
                    self.if_then(self.icmp_signed("==", tile_size, _INDEX(row_count))),
                    self._emit_loop(block_start, block_end, _TILE_WEIGHT_ROWS) as first_column,
                ):
                    rows = [self.add(first_row, _INDEX(index)) for index in range(row_count)]
                    columns = [self.add(first_column, _INDEX(index)) for index in range(_TILE_WEIGHT_ROWS)]
                    # A partial tile repeats its last column.
                    self._emit_tile(rows, [self._emit_min(column, self.sub(end, _INDEX(1))) for column in columns])
        self.ret_void()

    def _emit_tile(self, rows: list[ir.Value], columns: list[ir.Value]) -> None:
        """The dot products of the input's `rows` with the weight's rows `columns`."""
        inputs = [self._emit_row_address(self._input, row, self._in_features, _FLOAT) for row in rows]
        weights = [self._emit_row_address(self._weight, row, self._in_features, self._element_type) for row in columns]
        next_tile = self.gep(weights[-1], [self._in_features], source_etype=self._element_type)
        for row_sums in self._sums:
            for total in row_sums:
                self.store(_VECTOR(None), total)
        with self._emit_loop(_INDEX(0), self._in_features, _VECTOR_SIZE) as offset:
            self._emit_prefetch(next_tile, self.mul(offset, _INDEX(_TILE_WEIGHT_ROWS)))
            weight_vectors = [self._emit_load_weights(address, offset) for address in weights]
            for address, row_sums in zip(inputs, self._sums):
                input_vector = self.load(self.gep(address, [offset], source_etype=_FLOAT), typ=_VECTOR, align=1)
                for weight_vector, total in zip(weight_vectors, row_sums):
                    operands = [weight_vector, input_vector, self.load(total)]
                    self.store(self._emit_intrinsic("llvm.fma", _VECTOR, operands), total)
        for row, row_sums in zip(rows, self._sums):
            outputs = self._emit_row_address(self._output, row, self._out_features, _FLOAT)
            for column, total in zip(columns, row_sums):
                operands = [_FLOAT(-0.0), self.load(total)]
                result = self._emit_intrinsic("llvm.vector.reduce.fadd", _FLOAT, operands, fastmath=["reassoc"])
                self.store(result, self.gep(outputs, [column], source_etype=_FLOAT))

    def _emit_load_weights(self, address: ir.Value, offset: ir.Value) -> ir.Value:
        address = self.gep(address, [offset], source_etype=self._element_type)
        vector = self.load(address, typ=ir.VectorType(self._element_type, _VECTOR_SIZE), align=1)
        if self._dtype == torch.bfloat16:  # the upper half of a float32
            integers = ir.VectorType(_INT32, _VECTOR_SIZE)
            return self.bitcast(self.shl(self.zext(vector, integers), integers([16] * _VECTOR_SIZE)), _VECTOR)
        return self.fpext(vector, _VECTOR) if self._dtype == torch.float16 else vector

    def _emit_prefetch(self, address: ir.Value, offset: ir.Value) -> None:
        """As many weights as one iteration reads. Prefetching past the end of the weight cannot fault."""
        for start in range(0, _TILE_WEIGHT_ROWS * _VECTOR_SIZE, _CACHE_LINE_BYTES // self._dtype.itemsize):
            line = self.gep(address, [self.add(offset, _INDEX(start))], source_etype=self._element_type)
            is_write, locality, is_data = _INT32(0), _INT32(3), _INT32(1)
            self._emit_intrinsic("llvm.prefetch", ir.VoidType(), [line, is_write, locality, is_data])

    def _emit_row_address(self, matrix: ir.Value, row: ir.Value, stride: ir.Value, element_type: ir.Type) -> ir.Value:
        return self.gep(matrix, [self.mul(row, stride)], source_etype=element_type)

    def _emit_min(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._emit_intrinsic("llvm.smin", _INDEX, [left, right])

    def _emit_intrinsic(self, name: str, result_type: ir.Type, operands: list[ir.Value], **options: Any) -> ir.Value:
        signature = ir.FunctionType(result_type, [operand.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, operands, **options)

    @contextmanager
    def _emit_loop(self, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        """`for index in range(start, stop, step)`, where `start < stop`."""
        entry, body, exit_block = self.block, self.append_basic_block(), self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(_INDEX)
        index.add_incoming(start, entry)
        yield index
        next_index = self.add(index, _INDEX(step))
        index.add_incoming(next_index, self.block)
        self.cbranch(self.icmp_signed("<", next_index, stop), body, exit_block)
        self.position_at_end(exit_block)
