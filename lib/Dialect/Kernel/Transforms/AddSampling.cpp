//===- AddSampling.cpp - Choosing tokens on the GPU -----------------------===//

#include "mod/Dialect/Kernel/Passes.h"

namespace mod::kernel {
#define GEN_PASS_DEF_ADDSAMPLINGPASS
#include "mod/Dialect/Kernel/Passes.h.inc"
} // namespace mod::kernel

using namespace mod;
using namespace mod::kernel;
using mlir::func::FuncOp;

static constexpr int64_t largestVocabulary = 1 << 24;

static mlir::Value addPort(FuncOp entry, unsigned index, StringRef name,
                           ArrayRef<Dim> shape, mlir::Type element) {
  std::ignore =
      entry.insertArgument(index, getBufferType(element), {}, entry.getLoc());
  entry.setArgAttr(index, nn::nameAttr,
                   mlir::StringAttr::get(entry.getContext(), name));
  entry.setArgAttr(index, tensorAttr,
                   mlir::TypeAttr::get(nn::getTensorType(shape, element)));
  return entry.getArgument(index);
}

static void addSampling(FuncOp entry) {
  unsigned inputs = 0;
  for (; inputs < entry.getNumArguments() &&
         !entry.getArgAttr(inputs, outputAttr);
       ++inputs)
    if (nn::getInputName(entry, inputs) == drawsName)
      return;
  if (inputs == entry.getNumArguments() ||
      entry.getOps<KernelOpInterface>().empty())
    return;
  mlir::BlockArgument logits = entry.getArgument(inputs);
  mlir::Type element = nn::getElement(logits);
  Shape shape = nn::getShape(getPortType(logits));
  int64_t vocabulary =
      shape.size() == 3 ? shape[2].getConstant().value_or(0) : 0;
  if (!element.isFloat() || element.isF64() || !vocabulary ||
      vocabulary > largestVocabulary)
    return;

  auto b = mlir::ImplicitLocOpBuilder::atBlockTerminator(
      mlir::NameLoc::get(mlir::StringAttr::get(entry.getContext(), "sampling")),
      &entry.front());
  Dim count = Dim::symbol(drawsName);
  mlir::Value draws =
      addPort(entry, inputs, drawsName, {count, Dim::symbol("mod.words")},
              b.getF64Type());
  unsigned last = entry.getNumArguments();
  mlir::Value tokens =
      addPort(entry, last, "mod.tokens", count, b.getI64Type());
  entry.setArgAttr(last, outputAttr, b.getUnitAttr());
  mlir::Value batches = getSize(b, count);
  SampleOp::create(b, batches, logits, draws, tokens, vocabulary);
}

namespace {
struct AddSampling final
    : ModulePass<kernel::impl::AddSamplingPassBase<AddSampling>> {
  void run(mlir::ModuleOp module) override {
    if (!getTarget(module).isGpu())
      return markAllAnalysesPreserved();
    for (FuncOp entry : nn::getEntries(module))
      if (nn::EntryKind kind = nn::getEntry(entry).getKind();
          kind == nn::EntryKind::Prefill || kind == nn::EntryKind::Step)
        addSampling(entry);
  }
};
} // namespace
