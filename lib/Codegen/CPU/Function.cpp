//===- Function.cpp - A kernel's scratch memory, copies and calls ---------===//

#include "Cpu.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::cpu;

namespace LLVM = mlir::LLVM;

Memory Function::allocate(mlir::Type element, const Dim &count) {
  Memory memory =
      Memory{scratch, e.getI8Type()} + scratchBytes.getConstant().value_or(0);
  scratchBytes =
      scratchBytes + ceilDiv(count * element.getIntOrFloatBitWidth(), 512) * 64;
  return memory.as(element);
}

void Function::prefetch(Memory memory, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / memory.getElementBytes())
    LLVM::Prefetch::create(e, (memory + i).pointer, /*rw=*/0, /*hint=*/2,
                           /*cache=*/1);
}

Val Function::call(StringRef needed, StringRef name, Val like,
                   ArrayRef<Val> operands) {
  if (!needed.empty())
    extension = needed;
  SmallVector<mlir::Value> values(operands.begin(), operands.end());
  return e.wrap(
      LLVM::CallIntrinsicOp::create(e, like.value.getType(),
                                    e.getStringAttr("llvm.x86." + name), values)
          .getResult(0));
}

Val Function::load(mlir::Region &region, ArrayRef<Lanes> index, Val mask) {
  Val elements = run(region, index, isa.lanes, mask)[0];
  return mask ? select(mask, elements, 0) : elements;
}

void Function::copyRow(mlir::Region &region, SmallVector<Lanes> leading,
                       Val start, Val count, Memory to) {
  leading.emplace_back();
  e.loopVectors(count, isa.lanes, [&](Val i, Val mask) {
    leading.back() = Lanes::from(start + i, isa.lanes);
    Val elements = load(region, leading, mask);
    (to + i).store(elements);
  });
}
