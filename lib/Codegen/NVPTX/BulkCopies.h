//===- BulkCopies.h - Copies by the TMA of sm_90a ---------------*- C++ -*-===//

#ifndef MOD_LIB_CODEGEN_NVPTX_BULKCOPIES_H
#define MOD_LIB_CODEGEN_NVPTX_BULKCOPIES_H

#include "Block.h"

namespace mod::codegen::gpu {

/// One thread starts the copies of each step of a ring of stages, and an
/// mbarrier for each stage counts their bytes.
class BulkCopies {
public:
  /// A barrier must follow before the first `await`.
  BulkCopies(Block &b, int64_t stages);

  struct Range {
    Memory to, from;
    int64_t bytes;
  };
  void start(Val step, ArrayRef<Range> ranges) const;
  void await(Val step) const;
  /// After a barrier that follows the last `await`.
  void finish() const;

private:
  mlir::Value getMbarrier(Val step) const;

  Block &b;
  int64_t stages;
  Memory mbarriers;
};

} // namespace mod::codegen::gpu

#endif // MOD_LIB_CODEGEN_NVPTX_BULKCOPIES_H
