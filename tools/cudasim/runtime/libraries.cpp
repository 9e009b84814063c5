// cuBLAS and cuDNN: only the calls that must answer. torch still allocates cuBLAS's workspaces itself.
// build.py adds a function that succeeds and does nothing for every other call that torch can make.
#include <cstddef>

namespace sim {
namespace {

using Any = void*;

// torch keys its workspaces by handle, so each must be distinct.
int new_handle(void** handle) {
  *handle = new char;
  return 0;
}

int no_bytes(size_t* bytes) {
  *bytes = 0;
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** handle) { return new_handle(handle); }
int cublasLtCreate(void** handle) { return new_handle(handle); }
int cudnnCreate(void** handle) { return new_handle(handle); }

int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* algorithms) {
  *algorithms = 1;
  return 0;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any,
                                                             size_t* bytes) {
  return no_bytes(bytes);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Any, int, int, Any, Any, size_t* bytes) {
  return no_bytes(bytes);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Any, int, int, Any, Any, Any, Any, Any, Any, Any,
                                                      size_t* bytes) {
  return no_bytes(bytes);
}

}  // extern "C"
}  // namespace sim
