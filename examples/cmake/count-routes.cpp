//===- count-routes.cpp - Converts a model, and counts its routes ---------===//

#include "mod/Dialect/Mod/Passes.h"
#include "mod/Pipelines/Pipelines.h"

int main(int argc, char **argv) try {
  mod::require(argc == 2, "expected a model");
  mod::CompilerContext context;
  mlir::OwningOpRef<mlir::ModuleOp> module = context.load(argv[1]);
  mlir::PassManager passes(&context);
  passes.addPass(mod::createConvertPass());
  context.check(passes.run(*module));

  int routes = 0;
  module->walk([&](mod::RouteOp) { ++routes; });
  llvm::outs() << routes << " routes\n";
  return 0;
} catch (const std::exception &error) {
  llvm::errs() << "error: " << error.what() << "\n";
  return 1;
}
