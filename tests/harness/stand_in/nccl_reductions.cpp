// NCCL's types, and its arithmetic on them.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Half.h>

#include <cstdlib>
#include <type_traits>

#include "communicator.h"

namespace stand_in {
namespace {

// Those of ncclRedOpCreatePreMulSum. Their operations are numbered from ncclNumOps.
auto& factors = *new std::vector<double>;

template <class Visitor>
auto with_type(ncclDataType_t type, Visitor visit) {
  switch (type) {
    case ncclInt8: return visit(int8_t{});
    case ncclUint8: return visit(uint8_t{});
    case ncclInt32: return visit(int32_t{});
    case ncclUint32: return visit(uint32_t{});
    case ncclInt64: return visit(int64_t{});
    case ncclUint64: return visit(uint64_t{});
    case ncclFloat16: return visit(c10::Half{});
    case ncclBfloat16: return visit(c10::BFloat16{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    case ncclFloat8e4m3: return visit(c10::Float8_e4m3fn{});
    case ncclFloat8e5m2: return visit(c10::Float8_e5m2{});
    default: std::abort();
  }
}

// Like NCCL's, the maximum and minimum of a NaN and a number is the number.
template <class T>
T combine(T left, T right, ncclRedOp_t operation) {
  switch (operation) {
    case ncclProd: return left * right;
    case ncclMax: return left != left || right > left ? right : left;
    case ncclMin: return left != left || right < left ? right : left;
    default: return left + right;
  }
}

template <class T>
void reduce_as(const Messages& messages, T* result, ncclRedOp_t operation) {
  // NCCL averages floats by scaling each rank's share, and integers by dividing their sum.
  bool divides = operation == ncclAvg && std::is_integral_v<T>;
  bool scales = operation >= ncclAvg && !divides;
  T factor = operation > ncclAvg ? factors[operation - ncclNumOps] : 1.0 / messages.size();
  for (size_t index = 0; index < messages[0].size() / sizeof(T); index++) {
    for (size_t rank = 0; rank < messages.size(); rank++) {
      T share = reinterpret_cast<const T*>(messages[rank].data())[index];
      if (scales) share = share * factor;
      result[index] = rank ? combine(result[index], share, operation) : share;
    }
    if (divides) result[index] = result[index] / T(messages.size());
  }
}

}  // namespace

size_t bytes_of(size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto value) { return sizeof value; });
}

void reduce(const Messages& messages, void* result, ncclDataType_t type, ncclRedOp_t operation) {
  with_type(type, [&](auto value) {
    reduce_as(messages, static_cast<decltype(value)*>(result), operation);
  });
}

}  // namespace stand_in

extern "C" {

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* operation, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t) {
  using namespace stand_in;
  if (residence != ncclScalarHostImmediate) return ncclInvalidArgument;
  auto lock = lock_device();
  *operation = static_cast<ncclRedOp_t>(ncclNumOps + factors.size());
  with_type(type, [&](auto value) { factors.push_back(*static_cast<decltype(value)*>(factor)); });
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

}  // extern "C"
