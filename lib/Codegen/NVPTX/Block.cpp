//===- Block.cpp - The code of one thread block ---------------------------===//

#include "Block.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mod/Runtime/Program.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mod;
using namespace mod::codegen;
using namespace mod::codegen::gpu;

namespace arith = mlir::arith;
namespace LLVM = mlir::LLVM;
namespace NVVM = mlir::NVVM;

Vals gpu::keepRolled(Vals results) {
  mlir::Operation *loop = results[0].value.getDefiningOp();
  mlir::Builder b(loop);
  auto never = b.getAttr<LLVM::LoopUnrollAttr>(
      /*disable=*/b.getBoolAttr(true), nullptr, nullptr, nullptr, nullptr,
      nullptr, nullptr);
  auto annotation =
      LLVM::LoopAnnotationAttr::get(b.getContext(), {}, {}, {}, never, {}, {},
                                    {}, {}, {}, {}, {}, {}, {}, {}, {});
  loop->walk([&](mlir::Operation *each) {
    if (each == loop || llvm::isa<mlir::scf::ForOp>(each))
      each->setAttr("loop_annotation", annotation);
  });
  return results;
}

Val gpu::widen(Val position) {
  return position.convert<arith::ExtUIOp>(position.builder->getI64Type());
}

Val gpu::narrow(Val position) {
  return position.convert<arith::TruncIOp>(position.builder->getI32Type());
}

Val gpu::roundTo(Val floats, mlir::Type element) {
  return element.isF32() ? floats : floats.convert<arith::TruncFOp>(element);
}

Block::Block(Emitter &e, TargetAttr target, mlir::func::FuncOp kernel,
             ArrayRef<Val> arguments, Val shared, int64_t threads)
    : RegionVectorizer(e, kernel, arguments), target(target),
      precision(target.getPrecision()), threads(threads),
      number(e.wrap(NVVM::BlockIdXOp::create(e, e.getI32Type()))),
      thread(e.wrap(NVVM::ThreadIdXOp::create(e, e.getI32Type()))),
      warp(thread / warpSize), lane(thread % warpSize), shared(shared) {
  bufferAlignment = runtime::GpuKernel::alignment;
}

Val Block::index(int64_t value) const {
  return kernel::makeConstant(e, e.getI32Type(), double(value));
}

//===----------------------------------------------------------------------===//
// Shared memory
//===----------------------------------------------------------------------===//

Memory Block::allocate(mlir::Type element, int64_t count, int64_t alignment) {
  sharedTop = int64_t(llvm::alignTo(sharedTop, alignment));
  Memory memory =
      (Memory{shared, e.getI8Type()} + index(sharedTop)).as(element);
  sharedTop += count * memory.getElementBytes();
  sharedBytes = std::max(sharedBytes, sharedTop);
  return memory;
}

void Block::barrier() const { NVVM::Barrier0Op::create(e); }

void Block::warpBarrier() const { NVVM::SyncWarpOp::create(e, index(-1)); }

void Block::startCopy(Memory to, Memory from, Val isInside) const {
  Val bytes = isInside ? select(isInside, index(chunkBytes), 0) : Val();
  NVVM::CpAsyncOp::create(e, to.pointer, from.pointer, chunkBytes,
                          NVVM::LoadCacheModifierKind::CG, bytes);
}

void Block::commitCopies() const { NVVM::CpAsyncCommitGroupOp::create(e); }

void Block::awaitCopies(int64_t pending) const {
  NVVM::CpAsyncWaitGroupOp::create(e, pending);
}

//===----------------------------------------------------------------------===//
// The launch
//===----------------------------------------------------------------------===//

Val Block::countBlocks() const {
  return e.wrap(NVVM::GridDimXOp::create(e, e.getI32Type()));
}

Vals Block::takeTiles(Val first, Val end, ArrayRef<Val> initial,
                      function_ref<Vals(Val, Vals)> body) {
  isPersistent = true;
  Val blocks = countBlocks(), own = number;
  if (first.getConstant() != 0)
    own = first + (number + blocks - first % blocks) % blocks;
  return e.loop(own, end, blocks, initial, body);
}

Val Block::addParameter(mlir::Type type,
                        ArrayRef<mlir::NamedAttribute> attributes) {
  auto entry =
      number.value.getParentRegion()->getParentOfType<LLVM::LLVMFuncOp>();
  auto types = llvm::to_vector(entry.getArgumentTypes());
  types.push_back(type);
  SmallVector<mlir::DictionaryAttr> all;
  entry.getAllArgAttrs(all);
  all.push_back(e.getDictionaryAttr(attributes));
  entry.setFunctionType(
      LLVM::LLVMFunctionType::get(e.getType<LLVM::LLVMVoidType>(), types));
  entry.setAllArgAttrs(all);
  return e.wrap(entry.front().addArgument(type, e.getLoc()));
}

Val Block::addMap(kernel::TensorMapAttr map) {
  constexpr int64_t bytes = 128, alignment = 64;
  maps.push_back(map);
  return addParameter(
      e.getType<LLVM::LLVMPointerType>(),
      {{LLVM::LLVMDialect::getByValAttrName(),
        mlir::TypeAttr::get(LLVM::LLVMArrayType::get(e.getI8Type(), bytes))},
       {LLVM::LLVMDialect::getAlignAttrName(), e.getI64IntegerAttr(alignment)},
       {NVVM::NVVMDialect::getGridConstantAttrName(), e.getUnitAttr()}});
}

Memory Block::addScratch(int64_t bytes) {
  constexpr unsigned globalSpace = 1;
  scratchBytes = bytes;
  return {addParameter(e.getType<LLVM::LLVMPointerType>(globalSpace), {}),
          e.getI8Type()};
}

//===----------------------------------------------------------------------===//
// Threads together
//===----------------------------------------------------------------------===//

static Val shuffle(const Block &b, NVVM::ShflKind kind, Val value,
                   int64_t offset, Val members) {
  if (mlir::Type f64 = value.getElement(); f64.isF64())
    return shuffle(b, kind, value.convert<arith::BitcastOp>(b.e.getI64Type()),
                   offset, members)
        .convert<arith::BitcastOp>(f64);
  if (value.getElement().isInteger(64)) {
    Val low = shuffle(b, kind, narrow(value), offset, members);
    Val high = shuffle(b, kind, narrow(value >> 32), offset, members);
    return (widen(high) << 32) | widen(low);
  }
  Val distance = b.index(offset);
  Val lastLane = b.index(kind == NVVM::ShflKind::up ? 0 : warpSize - 1);
  return b.e.wrap(NVVM::ShflOp::create(b.e, value.getElement(), members, value,
                                       distance, lastLane, kind,
                                       mlir::UnitAttr()));
}

Val Block::reduce(nn::Reduction kind, Val value, int64_t team) {
  // Teams that share a warp may have parted ways, unless their rows are a
  // tile's.
  bool isApart = team < warpSize && team == rowTeam;
  Val members = isApart ? index((int64_t(1) << team) - 1) << lane / team * team
                        : index(-1);
  for (int64_t step = std::min(team, warpSize) / 2; step; step /= 2)
    value = Emitter::combine(
        kind, value,
        shuffle(*this, NVVM::ShflKind::bfly, value, step, members));
  if (team <= warpSize)
    return value;

  int64_t warps = threads / warpSize;
  Memory partial = allocate(value.getElement(), warps);
  e.when(equal(lane, 0), [&] { (partial + warp).store(value); });
  barrier();
  value = (partial + lane % warps).load();
  barrier(); // In a loop, the next round overwrites them.
  return reduce(kind, value, warps);
}

Val Block::getFromLane(Val value, Val source) const {
  return e.wrap(NVVM::ShflOp::create(e, value.getElement(), index(-1), value,
                                     source, index(warpSize - 1),
                                     NVVM::ShflKind::idx, mlir::UnitAttr()));
}

Val Block::scanWarp(Val value) const {
  for (int64_t step = 1; step < warpSize; step *= 2) {
    Val earlier = shuffle(*this, NVVM::ShflKind::up, value, step, index(-1));
    value = value + select(lane >= step, earlier, 0);
  }
  return value;
}

Block::Scan Block::scan(Val value) {
  int64_t warps = threads / warpSize;
  Memory totals = allocate(value.getElement(), warps);
  Val through = scanWarp(value);
  e.when(equal(lane, warpSize - 1), [&] { (totals + warp).store(through); });
  barrier();
  Val total = (totals + lane % warps).load();
  barrier(); // In a loop, the next round overwrites them.
  Val ahead =
      reduce(nn::Reduction::Sum, select(lane % warps < warp, total, 0), warps);
  return {ahead + through - value, reduce(nn::Reduction::Sum, total, warps)};
}

/// One thread speaks for the block: barriers order the others' accesses with
/// its fences, which order them with its atomic.
Val Block::arrivesLast(Memory counter, Val count) {
  namespace LLVM = mlir::LLVM;
  auto fence = [&] {
    LLVM::FenceOp::create(e, LLVM::AtomicOrdering::acq_rel, "device");
  };
  Val last = narrow(count) - 1;
  Memory earlier = allocate(e.getI32Type(), 1);
  barrier();
  return equal(last, e.when(last > 0, last, [&]() -> Vals {
    e.when(equal(thread, 0), [&] {
      fence();
      earlier.store(e.wrap(LLVM::AtomicRMWOp::create(
          e, LLVM::AtomicBinOp::uinc_wrap, counter.pointer, last,
          LLVM::AtomicOrdering::monotonic)));
      fence();
    });
    barrier();
    return {earlier.load()};
  })[0]);
}

//===----------------------------------------------------------------------===//
// Regions
//===----------------------------------------------------------------------===//

void Block::emit(kernel::StoreOp op, Width width) {
  mlir::Type element = nn::getElement(op.getBuffer());
  Val value = expand(op.getValue(), width.lanes);
  value =
      element.isBF16() ? roundTo(value, element) : toStorage(value, element);
  if (!width.lanes || isConsecutive(op.getOffset()))
    stores.push_back({locate(op.getBuffer(), op.getOffset()), value, {}});
  else
    stores.push_back({getMemory(op.getBuffer()), value,
                      expand(op.getOffset(), width.lanes)});
}

void Block::Store::write() const {
  if (offsets)
    memory.scatter(value, offsets, {});
  else
    memory.store(value);
}

SmallVector<Block::Store> Block::runUpToStores(mlir::Region &region,
                                               ArrayRef<Site> sites,
                                               int64_t lanes) {
  llvm::SaveAndRestore outer(stores, {});
  for (const Site &site : sites)
    run(region, site, lanes);
  return stores;
}

void Block::runTogether(mlir::Region &region, ArrayRef<Site> sites,
                        int64_t lanes, Val isWriter) {
  SmallVector<Store> all = runUpToStores(region, sites, lanes);
  auto write = [&] {
    for (const Store &store : all)
      store.write();
  };
  if (isWriter)
    e.when(isWriter, write);
  else
    write();
}

std::optional<Memory> Block::findElement(mlir::Region &region, const Site &site,
                                         size_t argument) {
  mlir::Value offset = region.getArgument(argument);
  while (offset.hasOneUse() && llvm::isa<arith::AddIOp>(*offset.user_begin()))
    offset = offset.user_begin()->getResult(0);
  auto load = region.front()
                  .getTerminator()
                  ->getOperand(0)
                  .getDefiningOp<kernel::LoadOp>();
  if (!load || load.getGuard() || load.getOffset() != offset ||
      !offset.hasOneUse())
    return std::nullopt;
  // Nothing uses the element that this loads.
  run(region, site);
  Memory found = locate(load.getBuffer(), offset);
  found.element = nn::getElement(load.getBuffer());
  return found;
}
