//===- BulkCopies.cpp - Copies by the TMA of sm_90a -----------------------===//

#include "BulkCopies.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace LLVM = mlir::LLVM;
namespace NVVM = mlir::NVVM;

BulkCopies::BulkCopies(Block &b, int64_t stages)
    : b(b), stages(stages), mbarriers(b.allocate(b.e.getI64Type(), stages)) {
  b.e.when(equal(b.thread, 0), [&] {
    for (int64_t i = 0; i < stages; ++i)
      NVVM::MBarrierInitOp::create(b.e, getMbarrier(b.index(i)), b.index(1),
                                   mlir::Value());
    b.fenceProxies();
  });
}

mlir::Value BulkCopies::getMbarrier(Val step) const {
  return (mbarriers + step % stages).pointer;
}

/// PTX 8.0 copies only into a cluster's memory, where a block's own has the
/// same addresses.
static mlir::Value inCluster(Emitter &e, Memory shared) {
  constexpr unsigned clusterSpace = 7;
  return LLVM::IntToPtrOp::create(
      e, e.getType<LLVM::LLVMPointerType>(clusterSpace),
      LLVM::PtrToIntOp::create(e, e.getI32Type(), shared.pointer.value)
          .getResult());
}

void BulkCopies::start(Val step, ArrayRef<Range> ranges) const {
  int64_t bytes = 0;
  for (const Range &range : ranges)
    bytes += range.bytes;
  b.e.when(equal(b.thread, 0), [&] {
    mlir::Value mbarrier = getMbarrier(step), none;
    NVVM::MBarrierArriveExpectTxOp::create(
        b.e, mlir::Type(), mbarrier, b.index(bytes), NVVM::MemScopeKind::CTA,
        /*relaxed=*/false, none);
    for (const Range &range : ranges)
      NVVM::CpAsyncBulkGlobalToSharedClusterOp::create(
          b.e, inCluster(b.e, range.to), range.from.pointer, mbarrier,
          b.index(range.bytes), none, none);
  });
}

void BulkCopies::await(Val step) const {
  auto isPending = [&](const Vals &) {
    Val isDone = b.e.wrap(NVVM::MBarrierTryWaitOp::create(
        b.e, b.e.getI1Type(), getMbarrier(step), step / stages % 2,
        mlir::Value(), NVVM::MemScopeKind::CTA));
    return equal(isDone, 0);
  };
  b.e.loopWhile({}, isPending, [](Vals none) { return none; });
}

void BulkCopies::finish() const {
  b.e.when(equal(b.thread, 0), [&] {
    for (int64_t i = 0; i < stages; ++i)
      NVVM::MBarrierInvalOp::create(b.e, getMbarrier(b.index(i)));
  });
}
