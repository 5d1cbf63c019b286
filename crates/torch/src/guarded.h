// Keeps C++ exceptions from crossing into Rust.

#pragma once

#include <exception>
#include <string>

// Runs `body`. Returns null, or a message that is valid until this thread's next failure.
template <typename Body>
const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
