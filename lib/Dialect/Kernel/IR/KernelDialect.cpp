//===- KernelDialect.cpp - The kernel dialect and its attributes ----------===//

#include "mod/Dialect/Kernel/KernelOps.h"

using namespace mlir;
using namespace mod;
using namespace mod::kernel;

#include "mod/Dialect/Kernel/KernelDialect.cpp.inc"
#include "mod/Dialect/Kernel/KernelEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "mod/Dialect/Kernel/KernelAttrs.cpp.inc"

using EmitError = llvm::function_ref<InFlightDiagnostic()>;

void KernelDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "mod/Dialect/Kernel/KernelAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "mod/Dialect/Kernel/KernelOps.cpp.inc"
      >();
}

Value kernel::getSize(ImplicitLocOpBuilder &builder, const Dim &size) {
  if (std::optional<int64_t> constant = size.getConstant())
    return arith::ConstantOp::create(builder,
                                     builder.getI64IntegerAttr(*constant));
  return SizeOp::create(builder, builder.getI64Type(),
                        builder.getAttr<nn::DimsAttr>(Shape{size}));
}

Type kernel::getScalarType(Type element) {
  Builder builder(element.getContext());
  if (element.isFloat())
    return element.isF64() ? element : builder.getF32Type();
  return element.isInteger(1) ? element : builder.getI64Type();
}

//===----------------------------------------------------------------------===//
// On other dialects' ops
//===----------------------------------------------------------------------===//

static bool isOneSize(Attribute value) {
  auto dims = dyn_cast<nn::DimsAttr>(value);
  return dims && dims.getValue().size() == 1;
}

template <typename Element>
static bool isListOf(Attribute value) {
  auto list = dyn_cast<ArrayAttr>(value);
  return list && !list.empty() && llvm::all_of(list, llvm::IsaPred<Element>);
}

static LogicalResult expect(bool isValid, Operation *op,
                            NamedAttribute attribute, StringRef what) {
  if (isValid)
    return success();
  return op->emitError("expected '")
         << attribute.getName().getValue() << "' to be " << what << ", got "
         << attribute.getValue();
}

LogicalResult
KernelDialect::verifyOperationAttribute(Operation *op,
                                        NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  if (name == targetAttr)
    return expect(isa<TargetAttr>(value), op, attribute, "a #kernel.target");
  if (name == checksAttr)
    return expect(isListOf<StringAttr>(value), op, attribute, "strings");
  if (name == workspaceAttr)
    return expect(isOneSize(value), op, attribute, "one size");
  if (name == labelAttr)
    return expect(isa<StringAttr>(value), op, attribute, "a string");
  if (name == variantsAttr)
    return expect(isListOf<GpuVariantAttr>(value) ||
                      isListOf<CpuVariantAttr>(value),
                  op, attribute, "some #kernel.cpu or some #kernel.gpu");
  return op->emitError("unknown attribute ") << attribute.getName();
}

LogicalResult
KernelDialect::verifyRegionArgAttribute(Operation *op, unsigned, unsigned index,
                                        NamedAttribute attribute) {
  if (attribute.getName() == outputAttr)
    return success();
  if (attribute.getName() != tensorAttr)
    return op->emitError("unknown attribute ") << attribute.getName();
  auto tensor = dyn_cast<TypeAttr>(attribute.getValue());
  return expect(tensor && nn::hasNamedDims(tensor.getValue()) &&
                    cast<FunctionOpInterface>(op).getArgumentTypes()[index] ==
                        getBufferType(getElementTypeOrSelf(tensor.getValue())),
                op, attribute, "a tensor of its buffer's elements");
}

ShapedType kernel::getPortType(BlockArgument port) {
  auto entry = cast<func::FuncOp>(port.getOwner()->getParentOp());
  auto tensor =
      entry.getArgAttrOfType<TypeAttr>(port.getArgNumber(), tensorAttr);
  require(bool(tensor), "expected argument ", port.getArgNumber(), " of @",
          entry.getName(), " to have a '", tensorAttr, "'");
  return cast<ShapedType>(tensor.getValue());
}

bool kernel::hasGradientPorts(func::FuncOp entry) {
  return llvm::any_of(llvm::seq(entry.getNumArguments()), [&](unsigned i) {
    return bool(entry.getArgAttr(i, nn::gradientAttr));
  });
}

//===----------------------------------------------------------------------===//
// Targets
//===----------------------------------------------------------------------===//

TargetAttr kernel::getTarget(ModuleOp module) {
  auto target = module->getAttrOfType<TargetAttr>(targetAttr);
  require(bool(target),
          "the module has no target; run --kernel-attach-target first");
  return target;
}

LogicalResult TargetAttr::verify(EmitError emitError, Architecture architecture,
                                 Precision precision, StringRef, bool vnni,
                                 bool bf16, bool portable) {
  bool isMissing =
      architecture >= Architecture::Sm80
          ? precision == Precision::Int8 || precision == Precision::Stored
          : precision == Precision::TF32 || precision == Precision::F16;
  if (isMissing)
    return emitError() << stringifyEnum(architecture) << " has no precision "
                       << stringifyEnum(precision);
  if ((vnni && architecture >= Architecture::Sm80) ||
      (bf16 && architecture != Architecture::Avx512) ||
      (portable && architecture != Architecture::Avx2))
    return emitError() << "expected vnni only on a CPU, bf16 only with avx512, "
                          "and portable only with avx2";
  return success();
}

bool TargetAttr::hasWgmma() const {
  return getArchitecture() == Architecture::Sm90a && !getOperandType().isF32();
}

/// The CPU rounds activations as it copies a block of them.
Type TargetAttr::getOperandType() const {
  Builder builder(getContext());
  if (isGpu() && getPrecision() == Precision::BF16)
    return builder.getBF16Type();
  return getPrecision() == Precision::F16 ? builder.getF16Type()
                                          : builder.getF32Type();
}

FormatAttr TargetAttr::getFloatFormat() const {
  auto get = [&](int64_t rows, int64_t columns) {
    return FormatAttr::get(getContext(), rows, columns, /*interleave=*/1,
                           /*bits=*/0, /*swizzled=*/hasWgmma(),
                           /*centered=*/false);
  };
  // One turn of the inner loop, on three lines. All processors share it.
  if (!isGpu())
    return get(4, 48);
  // Every tile divides a panel. For wgmma, it is one strip of shared memory.
  return get(64, hasWgmma() ? 64 : 128);
}

//===----------------------------------------------------------------------===//
// Weights
//===----------------------------------------------------------------------===//

LogicalResult DataAttr::verify(EmitError emitError, StringRef,
                               RankedTensorType tensor) {
  if (!tensor.hasStaticShape() || !nn::hasNamedDims(tensor))
    return emitError() << "expected a weight of a static type, got " << tensor;
  return success();
}

LogicalResult QuantizationAttr::verify(EmitError emitError, DataAttr, DataAttr,
                                       int64_t bits, int64_t blockRows,
                                       int64_t blockColumns, int64_t run,
                                       bool) {
  if ((bits != 4 && bits != 8) || std::min({blockRows, blockColumns}) < 1 ||
      run < 0)
    return emitError() << "expected 4 or 8 bits, in blocks that are not empty";
  return success();
}

LogicalResult FormatAttr::verify(EmitError emitError, int64_t rows,
                                 int64_t columns, int64_t interleave,
                                 int64_t bits, bool swizzled, bool) {
  constexpr int64_t longestSide = 4096;
  if (std::min({rows, columns, interleave}) < 1 || rows % interleave ||
      std::max(rows, columns) > longestSide)
    return emitError() << "expected panels of whole words, with sides in [1, "
                       << longestSide << "]";
  if (bits && ((bits != 4 && bits != 8) || interleave != 4 || rows % 16))
    return emitError() << "expected codes of 4 or 8 bits, four to a word, in "
                          "groups that 16 divides";
  if (swizzled && (interleave != 1 || columns % 64))
    return emitError() << "expected swizzled rows of whole strips of 64";
  return success();
}

//===----------------------------------------------------------------------===//
// Launches
//===----------------------------------------------------------------------===//

LogicalResult CpuVariantAttr::verify(EmitError emitError, StringRef,
                                     nn::DimsAttr serialItems,
                                     nn::DimsAttr grain,
                                     nn::DimsAttr scratchBytes) {
  for (nn::DimsAttr size : {serialItems, grain, scratchBytes})
    if (!isOneSize(size))
      return emitError() << "expected one size, got " << size;
  return success();
}

LogicalResult TensorMapAttr::verify(EmitError emitError, int64_t argument,
                                    nn::DimsAttr offset, nn::DimsAttr sizes,
                                    nn::DimsAttr strides, nn::DimsAttr box) {
  size_t rank = sizes.getValue().size();
  if (argument < 0 || !isOneSize(offset) || rank < 2 || rank > 5 ||
      strides.getValue().size() != rank - 1 || box.getValue().size() != rank)
    return emitError() << "expected an argument, one offset, and 2 to 5 axes, "
                          "with strides for all but the first";
  auto isSide = [](const Dim &side) {
    return side.isConstant() && Dim(1).isAtMost(side) && side.isAtMost(256);
  };
  if (!llvm::all_of(box.getValue(), isSide) ||
      !llvm::is_contained({Dim(16), Dim(32), Dim(64)}, box.getValue()[0]))
    return emitError() << "expected a box of 1 to 256 a side, with rows of 16, "
                          "32 or 64";
  return success();
}

LogicalResult GpuVariantAttr::verify(EmitError emitError, nn::DimsAttr blocks,
                                     int64_t threads, int64_t sharedBytes,
                                     int64_t resident, nn::DimsAttr estimate,
                                     int64_t scratchBytes, ArrayAttr maps) {
  if (!isOneSize(blocks) || threads < 1 || threads > 1024 ||
      std::min({sharedBytes, resident, scratchBytes}) < 0)
    return emitError() << "expected one count of blocks, 1 to 1024 threads, "
                          "and nothing negative";
  if ((estimate && estimate.getValue().size() != 2) ||
      (maps && !isListOf<TensorMapAttr>(maps)) || (scratchBytes && !resident))
    return emitError() << "expected an estimate of two sizes, maps that are "
                          "#kernel.map, and scratch only for resident blocks";
  return success();
}
