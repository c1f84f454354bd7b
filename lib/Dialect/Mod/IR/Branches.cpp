//===- Branches.cpp - The two graphs of a merged decoder ------------------===//

#include "mod/Dialect/Mod/Branches.h"

using namespace mod;
using namespace mod::nn;
using mlir::func::FuncOp;

static mlir::ModuleOp getSecondBranch(mlir::ModuleOp module) {
  for (auto nested : module.getOps<mlir::ModuleOp>())
    if (nested->hasAttr(ModDialect::conditionAttr))
      return nested;
  return {};
}

/// The name, element type and rank of each input and output.
static SmallVector<std::string> listPorts(FuncOp model) {
  SmallVector<std::string> ports;
  auto add = [&](StringRef role, StringRef name, mlir::Type type) {
    auto tensor = llvm::cast<mlir::ShapedType>(type);
    ports.push_back(
        toText(role, name, ":", tensor.getElementType(), tensor.getRank()));
  };
  for (auto [i, type] : llvm::enumerate(model.getArgumentTypes()))
    add("in ", getInputName(model, i), type);
  for (auto [i, type] : llvm::enumerate(model.getResultTypes()))
    add("out ", getOutputName(model, i), type);
  return ports;
}

SmallVector<FuncOp, 2> mod::getBranches(FuncOp model) {
  mlir::ModuleOp nested =
      getSecondBranch(model->getParentOfType<mlir::ModuleOp>());
  if (!nested)
    return {model};
  FuncOp second = getModel(nested);
  require(listPorts(model) == listPorts(second),
          "the two graphs of a merged decoder differ in their inputs or "
          "outputs; use --mod-drop-cache first");
  StringRef condition =
      nested->getAttrOfType<mlir::StringAttr>(ModDialect::conditionAttr);
  require(llvm::any_of(model.getArguments(),
                       [&](mlir::BlockArgument input) {
                         return getInputName(model, input.getArgNumber()) ==
                                    condition &&
                                isBool(input) && product(getShape(input)) == 1;
                       }),
          "expected the condition '", condition,
          "' to be an input of one boolean");
  return {model, second};
}
