//===- Warpgroup.cpp - Products on the tensor cores of sm_90a -------------===//

#include "Warpgroup.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/InterleavedRange.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace LLVM = mlir::LLVM;

/// The assembly's operands are the new sums, these inputs, and the old sums.
std::string Warpgroup::addInput(Val value, char constraint) {
  inputs.push_back(value);
  constraints += {',', constraint};
  return toText("$", sums.values.size() + inputs.size() - 1);
}

/// A matrix descriptor. Its fields count 16 bytes: the address, the distance
/// between strips, and that between groups of eight rows.
std::string Warpgroup::describe(const Shared &operand) {
  const SharedTile &tile = operand.tile;
  Offset offset = operand.isByDepth ? Offset{operand.depth, operand.position}
                                    : Offset{operand.position, operand.depth};
  int64_t row = tile.strip / tile.chunk, swizzle = 4 - llvm::Log2_64(row);
  int64_t start =
      (offset.columns / tile.strip * tile.rows + offset.rows) * row +
      offset.columns % tile.strip / tile.chunk;
  Val base = b.e.wrap(LLVM::PtrToIntOp::create(b.e, b.e.getI32Type(),
                                               tile.getMemory().pointer.value));
  Val address = widen(base / chunkBytes & 0x3fff);
  return addInput(
      address + (start | tile.rows * row << 16 | 8 * row << 32 | swizzle << 62),
      'l');
}

void Warpgroup::addStep(int64_t row, StringRef left, const Shared &right,
                        StringRef leftFlag) {
  StringRef type = b.precision == Precision::BF16 ? "bf16" : "f16";
  int64_t count = columns / 2, first = row / warpgroupRows * count;
  auto own = llvm::map_to_vector(llvm::seq(first, first + count),
                                 [](int64_t i) { return toText("$", i); });
  steps += toText("wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32.",
                  type, ".", type, " {", llvm::interleaved(own), "}, ", left,
                  ", ", describe(right), ", 1, 1, 1, ", leftFlag,
                  int(right.isByDepth), ";\n");
}

void Warpgroup::add(const Shared &left, const Shared &right) {
  addStep(left.position, describe(left), right, left.isByDepth ? "1, " : "0, ");
}

void Warpgroup::add(const Fragment &left, const Shared &right) {
  auto words = llvm::map_to_vector(left.registers, [&](Val word) {
    return addInput(b.e.wrap(b.e.createOrFold<LLVM::BitcastOp>(b.e.getI32Type(),
                                                               word.value)),
                    'r');
  });
  addStep(0, toText("{", llvm::interleaved(words), "}"), right, "");
}

/// One statement holds the fence, the steps and the wait, so that LLVM cannot
/// touch a sum in between.
void Warpgroup::run() {
  Emitter &e = b.e;
  SmallVector<StringRef> outputs(sums.values.size(), "=f");
  for (auto [i, sum] : llvm::enumerate(sums.values)) {
    inputs.push_back(sum);
    constraints += toText(",", i);
  }
  auto type = LLVM::LLVMStructType::getLiteral(
      e.getContext(), SmallVector<mlir::Type>(outputs.size(), e.getF32Type()));
  auto call = LLVM::InlineAsmOp::create(
      e, type, inputs,
      toText(
          "wgmma.fence.sync.aligned;\n", steps,
          "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;"),
      toText(llvm::join(outputs, ","), constraints, ",~{memory}"),
      /*has_side_effects=*/true, /*is_align_stack=*/false,
      LLVM::tailcallkind::TailCallKind::None, LLVM::AsmDialectAttr(),
      mlir::ArrayAttr());
  for (auto [i, sum] : llvm::enumerate(sums.values))
    sum =
        e.wrap(LLVM::ExtractValueOp::create(e, call.getResult(0), int64_t(i)));
}
