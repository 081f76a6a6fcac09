#pragma once

#include "server/core/frontend.h"
#include "server/http/http_server.h"

namespace sfi::openai {

// OpenAI's routes and vLLM's /tokenize and /detokenize, all behind the API key. Every refusal has OpenAI's error body.
HttpService Service(Frontend& frontend);

}  // namespace sfi::openai
