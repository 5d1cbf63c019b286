// Operators of libtorch that tch does not bind, and its description of itself. operators.rs declares these functions.

#include <ATen/Version.h>
#include <ATen/ops/_fused_adamw.h>

#include <string>

namespace {

// Runs `body`. Returns null, or a message that is valid until this thread's next failure.
template <typename Body>
const char* status_of(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

extern "C" {

const char* tidepool_fused_adamw(const at::Tensor* weights, const at::Tensor* gradient, const at::Tensor* first,
                                 const at::Tensor* second, const at::Tensor* number, const at::Tensor* divisor,
                                 double lr, double beta_1, double beta_2, double weight_decay, double eps) {
  return status_of([&] {
    at::_fused_adamw_(*weights, *gradient, *first, *second, /*max_exp_avg_sqs=*/{}, *number, lr, beta_1, beta_2,
                      weight_decay, eps, /*amsgrad=*/false, /*maximize=*/false,
                      divisor ? std::optional(*divisor) : std::nullopt);
  });
}

const char* tidepool_build_description(const char** text) {
  return status_of([&] {
    static const std::string description = at::show_config();
    *text = description.c_str();
  });
}
}
