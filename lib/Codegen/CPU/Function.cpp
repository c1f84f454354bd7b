//===- Function.cpp - A kernel's scratch memory and copies ----------------===//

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

void Function::prefetch(Memory memory) {
  LLVM::Prefetch::create(e, memory.pointer, /*rw=*/0, /*hint=*/2, /*cache=*/1);
}

void Function::copyRow(mlir::Region &region, SmallVector<Lanes> leading,
                       Val start, Val count, Memory to) {
  leading.emplace_back();
  e.loopVectors(count, isa.lanes, [&](Val i, Val mask) {
    leading.back() = Lanes::from(start + i, isa.lanes);
    Val elements = run(region, leading, isa.lanes, mask)[0];
    (to + i).store(mask ? select(mask, elements, 0) : elements);
  });
}
