// The driver call that describes a tensor to the bulk copy engine.

#include "Driver/Device.h"
#include "Machine/TensorMap.h"

#include <cstring>

using namespace emu;

static void requireEmulated(bool condition, std::string_view feature) {
  if (!condition)
    fail(CUDA_ERROR_NOT_SUPPORTED, feature, " is not emulated");
}

static unsigned elementBytes(CUtensorMapDataType type) {
  constexpr unsigned sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  requireEmulated(static_cast<unsigned>(type) < std::size(sizes),
                  concat("data type ", static_cast<int>(type)));
  return sizes[type];
}

static void setAxis(TensorMap &map, unsigned axis, uint64_t size,
                    uint64_t stride, uint32_t box) {
  require(size >= 1 && size <= uint64_t{1} << 32,
          concat("a size of 1 to 2^32 on axis ", axis, ", found ", size));
  require(axis == 0 || (stride % chunkBytes == 0 && stride < uint64_t{1} << 40),
          concat("a stride that is a multiple of 16 below 2^40 on axis ", axis,
                 ", found ", stride));
  require(box >= 1 && box <= 256,
          concat("a box of 1 to 256 on axis ", axis, ", found ", box));
  map.sizes[axis] = size;
  map.strides[axis] = stride;
  map.box[axis] = box;
}

static void setSwizzle(TensorMap &map, CUtensorMapSwizzle swizzle) {
  require(static_cast<unsigned>(swizzle) <= CU_TENSOR_MAP_SWIZZLE_128B,
          "no swizzle, or one of 32, 64 or 128 bytes");
  map.swizzle = chunkBytes << swizzle;
  uint64_t row = map.box[0] * map.strides[0];
  require(row % chunkBytes == 0,
          concat("box rows of a multiple of 16 bytes, found ", row));
  if (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE)
    return;
  require(row <= map.swizzle, concat("box rows within the swizzle's ",
                                     map.swizzle, " bytes, found ", row));
  requireEmulated(row == map.swizzle, "a box row shorter than its swizzle");
}

CUresult cuTensorMapEncodeTiled(
    CUtensorMap *result, CUtensorMapDataType type, cuuint32_t rank, void *base,
    const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
    const cuuint32_t *elementStrides, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
    CUtensorMapFloatOOBfill fill) {
  return call(Needs::Context, [&](Device &) {
    if (!isHopper())
      fail(CUDA_ERROR_NOT_SUPPORTED,
           "tensor maps need sm_90, but the GPU is sm_", computeCapability());
    require(result &&
                std::bit_cast<uintptr_t>(result) % TensorMap::alignment == 0,
            "a tensor map aligned to 64 bytes");
    require(rank >= 1 && rank <= TensorMap::maxRank,
            concat("a rank of 1 to 5, found ", rank));
    require(sizes && (strides || rank == 1) && box && elementStrides,
            "the sizes, strides, box and element strides");
    TensorMap map;
    map.rank = rank;
    map.base = std::bit_cast<uintptr_t>(base);
    require(map.base && map.base % chunkBytes == 0,
            "a tensor aligned to 16 bytes");
    requireEmulated(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE,
                    "interleaving");
    for (unsigned axis = 0; axis < rank; ++axis) {
      setAxis(map, axis, sizes[axis],
              axis ? strides[axis - 1] : elementBytes(type), box[axis]);
      requireEmulated(elementStrides[axis] == 1,
                      "an element stride other than 1");
    }
    setSwizzle(map, swizzle);
    require(static_cast<unsigned>(promotion) <=
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            "an L2 promotion of at most 256 bytes");
    if (fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
      require(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA &&
                  type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
              "zero fill, or NaN fill of a floating-point type");
      // Repeated, this is a NaN in all four formats.
      map.fill = 0x7FF7;
    }
    auto *bytes = reinterpret_cast<uint8_t *>(result);
    std::memset(bytes, 0, sizeof(CUtensorMap));
    std::memcpy(bytes, &map, sizeof map);
  });
}
