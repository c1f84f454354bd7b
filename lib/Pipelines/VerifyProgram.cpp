//===- VerifyProgram.cpp - What linking assumes of a lowered module -------===//
//
// Lowering makes all of this so, but its result may have been edited since.
//
//===----------------------------------------------------------------------===//

#include "Library.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mod/Codegen/Passes.h"
#include "mod/Dialect/Mod/Source.h"
#include "mod/Dialect/NN/Model.h"

using namespace mlir;
using namespace mod;
using namespace mod::kernel;
using nn::EntryKind;

static void checkData(DataAttr data) {
  nn::getData(data.getName(), data.getTensor());
}

/// Throws unless `op` is a launch, or an argument that the runtime can pass.
static void checkLaunchOrArgument(Operation *op) {
  llvm::TypeSwitch<Operation *>(op)
      .Case([](WeightOp weight) { checkData(weight.getData()); })
      .Case([](PackOp pack) {
        for (MatrixAttr matrix : pack.getMatrices()) {
          checkData(matrix.getData());
          if (QuantizationAttr coding = matrix.getQuantization())
            llvm::for_each(ArrayRef({coding.getScales(), coding.getZeros()}),
                           checkData);
        }
      })
      .Case([](func::CallOp launch) {
        require(
            SymbolTable::lookupNearestSymbolFrom(launch, launch.getCalleeAttr())
                ->hasAttr(variantsAttr),
            "expected @", launch.getCallee(), " to have '", variantsAttr, "'");
      })
      .Case<SizeOp, AllocOp, StatusOp, func::ReturnOp>([](auto) {})
      .Default([](Operation *other) {
        fail("expected only launches and their arguments, got '",
             other->getName(), "'");
      });
}

static void checkPorts(func::FuncOp entry) {
  bool hasOutput = false, hasCondition = false;
  StringAttr condition = nn::getEntry(entry).getCondition();
  for (BlockArgument port : entry.getArguments()) {
    getPortType(port);
    bool isOutput = bool(entry.getArgAttr(port.getArgNumber(), outputAttr));
    require(isOutput || !hasOutput, "expected the inputs of @", entry.getName(),
            " ahead of its outputs");
    hasOutput = isOutput;
    hasCondition |= condition && !isOutput &&
                    nn::getInputName(entry, port.getArgNumber()) == condition;
  }
  require(hasCondition == (nn::getEntry(entry).getKind() == EntryKind::Cached),
          "expected just a cached entry to have an input as its condition");
}

/// The runtime knows entries by their places.
static void checkOrder(ArrayRef<func::FuncOp> entries) {
  SmallVector<EntryKind> kinds =
      llvm::map_to_vector(entries, [](func::FuncOp entry) {
        return nn::getEntry(entry).getKind();
      });
  auto are = [&](ArrayRef<EntryKind> expected) {
    return expected == ArrayRef(kinds);
  };
  using enum EntryKind;
  if (kinds.size() == 4 && kinds[1] == Prefill &&
      entries[1]->hasAttrOfType<ArrayAttr>(sourceCachesAttr))
    kinds.erase(kinds.begin() + 1);
  while (kinds.size() > 3 && kinds.back() == Backward)
    kinds.pop_back();
  require(
      are({Run}) || are({Run, Cached}) || are({Run, Forward, Backward}) ||
          (are({Run, Prefill, Step}) &&
           entries.back()->hasAttrOfType<nn::DecodingAttr>(nn::decodingAttr)),
      "expected the entry run, and then none, or cached, or forward and "
      "backward, or prefill and a step with its 'nn.decoding'");
}

static void checkCode(func::FuncOp kernel, ArrayAttr variants,
                      ModuleOp module) {
  bool isGpu = getTarget(module).isGpu();
  require(isa<GpuVariantAttr>(variants[0]) == isGpu, "expected variants of @",
          kernel.getName(), " for ", getTarget(module));
  SmallVector<std::string> names;
  for (size_t i = 0; i < variants.size(); ++i) {
    if (isGpu)
      names.push_back(runtime::GpuKernel::getEntry(kernel.getName(), i));
    else
      llvm::append_range(names,
                         codegen::getCpuFunctionNames(kernel.getName(), i));
  }
  for (const std::string &name : names)
    require(isa_and_present<LLVM::LLVMFuncOp>(SymbolTable::lookupSymbolIn(
                codegen::findCodeModule(module), name)),
            "expected the function @", name, " in @", codeModuleName);
}

LogicalResult mod::verifyProgram(ModuleOp module) {
  SmallVector<func::FuncOp> entries = nn::getEntries(module);
  if (failed(diagnose(module.getLoc(), [&] { checkOrder(entries); })))
    return failure();
  for (func::FuncOp function : module.getOps<func::FuncOp>()) {
    if (failed(diagnose(function.getLoc(), [&] {
          if (auto variants = function->getAttrOfType<ArrayAttr>(variantsAttr))
            checkCode(function, variants, module);
          if (!llvm::is_contained(entries, function))
            return;
          checkPorts(function);
          for (Operation &op : function.getOps())
            checkLaunchOrArgument(&op);
        })))
      return failure();
  }
  return success();
}
