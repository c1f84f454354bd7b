//===- RouteJson.h - A route's settings, as JSON ----------------*- C++ -*-===//

#ifndef MOD_LIB_DIALECT_MOD_TRANSFORMS_INSPECTION_ROUTEJSON_H
#define MOD_LIB_DIALECT_MOD_TRANSFORMS_INSPECTION_ROUTEJSON_H

#include "mod/Dialect/Mod/ModOps.h"
#include "llvm/Support/JSON.h"

namespace mod {

inline llvm::json::Object describeRoute(RouteOp route) {
  return llvm::json::Object{{"name", route.getLabel()},
                            {"unit", stringifyRoutedUnit(route.getUnit())},
                            {"select", stringifySelection(route.getSelect())},
                            {"capacity", route.getCapacity()},
                            {"keep_first", route.getKeepFirst()},
                            {"keep_last", route.getKeepLast()},
                            {"predictor", bool(route.getLogits())}};
}

} // namespace mod

#endif // MOD_LIB_DIALECT_MOD_TRANSFORMS_INSPECTION_ROUTEJSON_H
