//===- Plan.cpp - Which values get a buffer and a kernel ------------------===//

#include "Plan.h"

#include "Projections.h"
#include "mod/Dialect/NN/Evaluate.h"
#include "mod/Dialect/NN/Model.h"

using namespace mod;
using namespace mod::nn;
using kernel::Group;
using kernel::Plan;
using mlir::Operation;
using mlir::Value;

static constexpr int mostInlinedConcats = 5;

bool kernel::isDotProduct(Operation *op) {
  auto matmul = llvm::dyn_cast<MatMulOp>(op);
  return matmul && (getDim(matmul, -1) == 1 || !isFloat(matmul) ||
                    getElement(matmul).isF64());
}

bool kernel::isColumnSum(Operation *op) {
  auto sum = llvm::dyn_cast<ReduceOp>(op);
  return sum && sum.getKind() == Reduction::Sum && sum.getAxis() == 0 &&
         getRank(sum) == 2 && getDim(sum, 1) != 1;
}

Value kernel::skipReshapes(Value value) {
  auto reshape = value.getDefiningOp<ReshapeOp>();
  return reshape ? skipReshapes(reshape.getInput()) : value;
}

/// Whether `use` goes to tiles of products.
static bool isFactor(mlir::OpOperand &use) {
  auto isAmong = [&](auto &...operands) {
    return ((&use == &operands) || ...);
  };
  return llvm::TypeSwitch<Operation *, bool>(use.getOwner())
      .Case([](MatMulOp op) { return !kernel::isDotProduct(op); })
      .Case<AttentionOp, AttentionForwardOp, CachedAttentionOp>([&](auto op) {
        return isAmong(op.getQueryMutable(), op.getKeyMutable(),
                       op.getValueMutable());
      })
      .Case([&](AttentionBackwardOp op) {
        return isAmong(op.getQueryMutable(), op.getKeyMutable(),
                       op.getValueMutable(), op.getGradientMutable());
      })
      .Default(false);
}

/// Whether it is the one query of a step, which no tile takes.
static bool isStepQuery(mlir::OpOperand &use) {
  auto op = llvm::dyn_cast<CachedAttentionOp>(use.getOwner());
  return op && &use == &op.getQueryMutable() &&
         getEntry(op->getParentOfType<mlir::func::FuncOp>()).getKind() ==
             EntryKind::Step;
}

/// Whether it is weights that are packed when compiling.
static bool isPacked(mlir::OpOperand &use) {
  auto op = llvm::dyn_cast<MatMulOp>(use.getOwner());
  return op && &use == &op.getRhsMutable() && !kernel::isDotProduct(op) &&
         !kernel::findWeights(use.get()).empty();
}

/// Whether `use` says which tokens count, and by how much, as a mask does.
/// Nothing for an op without such operands.
static std::optional<bool> isMask(mlir::OpOperand &use) {
  return llvm::TypeSwitch<Operation *, std::optional<bool>>(use.getOwner())
      .Case<AttentionOp, AttentionForwardOp, CachedAttentionOp>(
          [&](auto) { return !isFactor(use); })
      .Case([&](AttentionBackwardOp op) {
        return !isFactor(use) && &use != &op.getLogSumsMutable() &&
               &use != &op.getDeltasMutable();
      })
      .Case([&](RouteOp op) { return &use != &op.getScoresMutable(); })
      .Default(std::nullopt);
}

/// Whether `use` is what an op picks elements from, rather than its indices.
static bool isPickedFrom(mlir::OpOperand &use) {
  return llvm::TypeSwitch<Operation *, bool>(use.getOwner())
      .Case<TakeOp, TakeAlongOp, TakeRowsOp>(
          [&](auto op) { return &use == &op.getInputMutable(); })
      .Case([&](GatherOp op) { return &use == &op.getSourceMutable(); })
      .Default(false);
}

static bool isReduction(Operation *op) {
  return (llvm::isa<ReduceOp>(op) && !kernel::isColumnSum(op)) ||
         kernel::isDotProduct(op);
}

static bool takesEpilogue(Operation *op) {
  return (llvm::any_of(op->getOpOperands(), isFactor) &&
          op->getNumResults() == 1) ||
         llvm::isa<NormOp, NormBackwardOp, SoftmaxOp>(op);
}

//===----------------------------------------------------------------------===//
// Epilogues
//===----------------------------------------------------------------------===//

/// Whether `op` can run on each element of the `open` values as it is made.
static bool canFollow(Operation *op, const llvm::SmallDenseSet<Value> &open) {
  auto isOpen = [&](Value value) { return open.contains(value); };
  if (auto map = llvm::dyn_cast<MapOp>(op))
    return llvm::all_of(map.getInputs(), [&](Value input) {
      return !isOpen(input) || getShape(input) == getShape(map.getResult());
    });
  // The others move elements, so nothing else may be under way.
  Value input = op->getOperand(0);
  if (open.size() != 1 || !isOpen(input) || !input.hasOneUse())
    return false;
  if (auto transpose = llvm::dyn_cast<TransposeOp>(op))
    return transpose.getPermutation().back() == getRank(input) - 1;
  return llvm::isa<ReshapeOp, ScatterAddOp>(op);
}

/// Whether the kernel of `dominant` leaves out the unused slots of `scatter`,
/// which must not be written.
static bool skipsUnusedSlots(Operation *dominant, ScatterAddOp scatter) {
  return ArrayRef(getShape(dominant->getResult(0))).take_front(2) ==
         ArrayRef(getShape(scatter.getRows()));
}

/// The first op after `op` that uses one of `values`, or null.
static Operation *findNextUser(Operation *op,
                               const llvm::SmallDenseSet<Value> &values) {
  Operation *next = nullptr;
  for (Value value : values)
    for (Operation *user : value.getUsers())
      if (op->isBeforeInBlock(user) && (!next || user->isBeforeInBlock(next)))
        next = user;
  return next;
}

/// `dominant`, and the longest run of ops after it that leaves a single value.
static SmallVector<Operation *>
growEpilogue(Operation *dominant, const llvm::DenseSet<Operation *> &claimed) {
  llvm::SmallSetVector<Operation *, 8> ops;
  llvm::SmallDenseSet<Value> open = {dominant->getResult(0)};
  ops.insert(dominant);
  size_t length = 1;
  for (Operation *op = dominant; (op = findNextUser(op, open));) {
    auto scatter = llvm::dyn_cast<ScatterAddOp>(op);
    if (claimed.contains(op) || !canFollow(op, open) ||
        (scatter && !skipsUnusedSlots(dominant, scatter)))
      break;
    ops.insert(op);
    for (Value operand : op->getOperands())
      if (llvm::all_of(operand.getUsers(),
                       [&](Operation *user) { return ops.contains(user); }))
        open.erase(operand);
    open.insert(op->getResult(0));
    if (open.size() == 1 && !isView(op))
      length = ops.size();
    if (scatter)
      break;
  }
  return llvm::to_vector(ops.getArrayRef().take_front(length));
}

/// Has the product of `group` take over one whose result only its epilogue
/// reads, at the same place.
static void takePartner(Group &group, Plan &plan) {
  auto own = llvm::dyn_cast<MatMulOp>(group.getDominant());
  auto maps = ArrayRef(group.ops).drop_front().take_while(llvm::IsaPred<MapOp>);
  for (Operation *map : own ? maps : ArrayRef<Operation *>()) {
    for (Value input : map->getOperands()) {
      auto found = plan.find(input.getDefiningOp());
      if (found == plan.end() || &found->second == &group)
        continue;
      ArrayRef<Operation *> ops = found->second.ops;
      auto other = llvm::dyn_cast<MatMulOp>(ops.front());
      if (other && !found->second.partner && other.getType() == own.getType() &&
          llvm::all_of(ops.drop_front(), llvm::IsaPred<MapOp>) &&
          llvm::all_of(input.getUsers(),
                       [&](Operation *user) {
                         return llvm::is_contained(maps, user);
                       }) &&
          kernel::canMerge(own, other)) {
        group.partner = other;
        return plan.erase(found);
      }
    }
  }
}

//===----------------------------------------------------------------------===//
// Recomputing or storing
//===----------------------------------------------------------------------===//

namespace {
/// How kernels would read a value, were it not stored.
struct Demand {
  llvm::SmallPtrSet<Operation *, 2> kernels;
  /// Each element once, for one element of a map.
  bool isDirect = true;
  /// Some elements many times, other than by a whole vector at once.
  bool isRepeated = false;
  /// As an operand of a product, through no arithmetic.
  bool anyProduct = false, allProducts = true;
  bool allMasks = true;
  /// The most concatenations on the way. Each can double a kernel's code.
  int concats = 0;

  void merge(const Demand &other) {
    kernels.insert_range(other.kernels);
    isDirect &= other.isDirect;
    isRepeated |= other.isRepeated;
    anyProduct |= other.anyProduct;
    allProducts &= other.allProducts;
    allMasks &= other.allMasks;
    concats = std::max(concats, other.concats);
  }
};
} // namespace

/// Whether broadcasting `operand` to `shape` stretches more than trailing axes.
static bool repeatsRows(Value operand, Shape shape) {
  Shape own = getShape(operand);
  while (!own.empty() && own.back() == 1) {
    own.pop_back();
    shape.pop_back();
  }
  return product(own) != product(shape);
}

/// What `use` asks of its operand, given the demand on its op's result.
static Demand getOperandDemand(mlir::OpOperand &use, Demand demand) {
  Operation *op = use.getOwner();
  Shape shape = getShape(op->getResult(0));
  if (llvm::isa<MapOp, BroadcastOp>(op) &&
      product(getShape(use.get())) != product(shape)) {
    demand.isDirect = false;
    demand.isRepeated |= repeatsRows(use.get(), shape);
  }
  demand.isDirect &= llvm::isa<MapOp>(op) || isView(op);
  demand.isRepeated |=
      llvm::isa<NormOp, NormBackwardOp, SoftmaxOp, CumSumOp, ArgSortOp>(op) ||
      (llvm::isa<TakeOp>(op) && isPickedFrom(use));
  demand.concats += llvm::isa<ConcatOp>(op);
  bool movesData = isView(op) || getMap(op->getResult(0), Fn::Cast) ||
                   llvm::isa<ConcatOp>(op) || isPickedFrom(use);
  if (!movesData)
    demand.anyProduct = demand.allProducts = isFactor(use) && !isStepQuery(use);
  demand.allMasks = isMask(use).value_or(demand.allMasks);
  return demand;
}

/// Whether a kernel reads `gather` after a scatter that could otherwise have
/// overwritten its source.
static bool outlivesSource(GatherOp gather, const Demand &demand) {
  return llvm::any_of(gather.getSource().getUsers(), [&](Operation *user) {
    auto scatter = llvm::dyn_cast<ScatterAddOp>(user);
    return scatter && scatter.getBase() == gather.getSource() &&
           llvm::any_of(demand.kernels, [&](Operation *kernel) {
             return scatter->isBeforeInBlock(kernel);
           });
  });
}

static bool isWorthStoring(Operation *op, const Demand &demand) {
  if (llvm::isa<RouteOp, ScatterAddOp, PutOp, AppendOp, CumSumOp, ArgSortOp,
                AttentionForwardOp, AttentionBackwardOp>(op) ||
      kernel::isColumnSum(op))
    return true;
  if (auto gather = llvm::dyn_cast<GatherOp>(op))
    return outlivesSource(gather, demand);
  // Its source spans every position, and so must not be what is stored.
  if (llvm::isa<TakeRowsOp>(op))
    return isFloat(op->getResult(0)) && !demand.allMasks &&
           !op->getOperand(0).getDefiningOp<AppendOp>();
  // A product's tiles would keep an address for each input, in each of their
  // rows.
  if (llvm::isa<ConcatOp>(op))
    return (demand.anyProduct &&
            (demand.kernels.size() > 1 || op->getNumOperands() > 2)) ||
           demand.concats >= mostInlinedConcats;
  if (isReduction(op))
    return !demand.isDirect || demand.kernels.size() > 1;
  // A mask is never stored: it could take the square of the length.
  auto map = llvm::dyn_cast<MapOp>(op);
  if (!map || !isFloat(map) || map.getFn() == Fn::Cast ||
      map.getFn() == Fn::DropoutFactor || demand.allMasks ||
      product(getShape(map.getResult())) == 1)
    return false;
  bool isCostly = map.getFn() == Fn::Pow || map.getFn() >= Fn::Sqrt;
  return demand.anyProduct || demand.kernels.size() > 1 ||
         (isCostly && demand.isRepeated);
}

Plan kernel::planFusion(mlir::func::FuncOp model) {
  Plan plan;
  auto ops = llvm::reverse(model.front().without_terminator());

  // The later of two products takes the ops that join them, as in a gated MLP.
  llvm::DenseSet<Operation *> claimed;
  for (Operation &op : ops) {
    if (!takesEpilogue(&op))
      continue;
    Group group{growEpilogue(&op, claimed)};
    claimed.insert_range(group.ops);
    plan[group.getRoot()] = group;
  }
  for (Operation &op : ops)
    if (auto group = plan.find(&op); group != plan.end())
      takePartner(group->second, plan);

  llvm::DenseMap<Value, Demand> demands;
  for (Value output : model.front().getTerminator()->getOperands()) {
    demands[skipReshapes(output)].allProducts = false;
    if (Operation *op = skipReshapes(output).getDefiningOp())
      plan.try_emplace(op, Group{{op}}).first->second.isReturned = true;
  }
  for (Operation &op : ops) {
    Demand demand = demands.lookup(op.getResult(0));
    bool isStored = plan.contains(&op) ||
                    (!claimed.contains(&op) && isWorthStoring(&op, demand));
    if (isStored) {
      Group &group = plan.try_emplace(&op, Group{{&op}}).first->second;
      // A put may add to its result many times, and must not round it.
      for (Value result : op.getResults())
        group.feedsOnlyProducts.push_back(demands.lookup(result).allProducts &&
                                          !llvm::isa<PutOp>(op));
      demand = {{&op}, /*isDirect=*/!claimed.contains(&op), false, false, false,
                false};
    }
    if (isReduction(&op) && !demand.kernels.empty())
      plan[*demand.kernels.begin()].reduces = true;
    if (!demand.kernels.empty())
      for (mlir::OpOperand &use : op.getOpOperands())
        if (!isPacked(use))
          demands[use.get()].merge(getOperandDemand(use, demand));
  }
  return plan;
}
