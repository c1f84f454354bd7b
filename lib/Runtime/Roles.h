//===- Roles.h - The inputs that decoding can make --------------*- C++ -*-===//

#ifndef MOD_LIB_RUNTIME_ROLES_H
#define MOD_LIB_RUNTIME_ROLES_H

#include "Model.h"

#include <bit>

namespace mod::runtime {

inline bool isLeftOut(const mod_tensor &tensor) {
  return tensor.dtype == MOD_LEFT_OUT && !tensor.data;
}

/// What an input of this role holds for a real token at `position`. Nothing for
/// an input that only the caller knows.
inline std::optional<int64_t> getUsualValue(const Tensor &port,
                                            int64_t position) {
  const std::string &role = port.role;
  if (role == "inverted_mask" || role == "token_types" || role == "unused")
    return 0;
  if (port.dtype == MOD_F16 || port.dtype == MOD_BF16 ||
      (role != "mask" && role != "positions"))
    return std::nullopt;
  return role == "mask" ? 1 : position;
}

/// Writes `value` as an element of `dtype`. x86 puts the low bytes first.
inline void storeNumber(void *element, int64_t dtype, int64_t value) {
  if (dtype == MOD_F32)
    value = std::bit_cast<int32_t>(float(value));
  if (dtype == MOD_F64)
    value = std::bit_cast<int64_t>(double(value));
  std::memcpy(element, &value, getElementBytes(dtype));
}

inline bool holdsNumber(const void *element, int64_t dtype, int64_t value) {
  int64_t expected = 0;
  storeNumber(&expected, dtype, value);
  return std::memcmp(element, &expected, getElementBytes(dtype)) == 0;
}

} // namespace mod::runtime

#endif // MOD_LIB_RUNTIME_ROLES_H
