//===- NarrowOperands.cpp - Second buffers, in the products' type ---------===//
//
// A trained matrix is f32, and nearly every gradient that a product reads is
// summed in f32 too, for a bias or a residual. A product would round them again
// for each tile, and could not copy them asynchronously. A twin is rounded
// once, to the same values.
//
//===----------------------------------------------------------------------===//

#include "NarrowOperands.h"

#include "RowSpace.h"
#include "mod/Dialect/NN/Model.h"

using namespace mod;
using namespace mod::kernel;
using mlir::Operation;
using mlir::Value;

using Regions = SmallVector<mlir::Region *>;

static Regions getFactors(Operation *kernel) {
  return llvm::TypeSwitch<Operation *, Regions>(kernel)
      .Case<MatMulOp, OuterOp>(
          [](auto op) { return Regions{&op.getLhs(), &op.getRhs()}; })
      .Case([](AttentionOp op) {
        return Regions{&op.getQuery(), &op.getKey(), &op.getValue()};
      })
      .Case([](AttentionBackwardOp op) {
        return Regions{&op.getQuery(), &op.getKey(), &op.getValue(),
                       &op.getGradient()};
      })
      .Default(Regions());
}

/// The elements of a buffer that is worth a twin: one in the workspace, an
/// output's gradient, or a trained matrix. Other inputs, such as a table, may
/// be read only in part.
static std::optional<Dim> findSize(mlir::func::FuncOp function, LoadOp load) {
  if (auto alloc = load.getBuffer().getDefiningOp<AllocOp>())
    return alloc.getSize().getValue()[0];
  auto port = llvm::dyn_cast<mlir::BlockArgument>(load.getBuffer());
  if (!port)
    return std::nullopt;
  Dim size = product(nn::getShape(getPortType(port)));
  auto matmul = llvm::dyn_cast<MatMulOp>(load->getParentOp());
  bool isMatrix = matmul && load->getParentRegion() == &matmul.getRhs() &&
                  size.isConstant();
  return isMatrix || function.getArgAttr(port.getArgNumber(), nn::gradientAttr)
             ? std::optional(size)
             : std::nullopt;
}

/// Has the kernel that writes `buffer` write `twin` too. Where there is not
/// just one such kernel, adds one ahead of `reader`.
static void fill(Host &host, Value twin, Value buffer, const Dim &size,
                 Operation *reader) {
  mlir::ImplicitLocOpBuilder &b = host.getBuilder();
  mlir::OpBuilder::InsertionGuard restore(b);
  auto stores =
      llvm::filter_to_vector(buffer.getUsers(), llvm::IsaPred<StoreOp>);
  if (stores.size() == 1) {
    b.setInsertionPointAfter(stores[0]);
    llvm::cast<StoreOp>(b.clone(*stores[0])).getBufferMutable().set(twin);
    return;
  }
  int64_t width = 1024;
  while (!size.divideExactly(width))
    width /= 2;
  b.setInsertionPoint(reader);
  b.setLoc(reader->getLoc());
  Elements e(host);
  Shape shape = {floorDiv(size, width), width};
  buildMap(host, e, shape, {}, [&](const Index &i) {
    e.store(e.load(buffer, linearize(i, shape)), twin, linearize(i, shape));
  });
}

void kernel::narrowOperands(Host &host) {
  llvm::DenseMap<Value, Value> twins;
  for (Operation &kernel : host.getFunction().getOps()) {
    for (mlir::Region *region : getFactors(&kernel)) {
      if (region->empty())
        continue;
      Value element = region->front().getTerminator()->getOperand(0);
      auto load = element.getDefiningOp<LoadOp>();
      if (!load || !nn::getElement(load.getBuffer()).isF32())
        continue;
      std::optional<Dim> size = findSize(host.getFunction(), load);
      if (!size)
        continue;
      Value &twin = twins[load.getBuffer()];
      if (!twin) {
        twin = host.allocate(*size, host.getOperandType());
        fill(host, twin, load.getBuffer(), *size, &kernel);
      }
      load.getBufferMutable().set(twin);
    }
  }
}
