//===- my-opt.cpp - An opt tool with routing, and nothing else of ours ----===//

#include "mlir/InitAllDialects.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mod/Conversion/Passes.h"
#include "mod/Dialect/Mod/ModOps.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  mlir::registerAllDialects(registry);
  registry.insert<mod::ModDialect>();
  mod::registerConvertModToLinalgPass();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Lowers routing to linalg\n", registry));
}
