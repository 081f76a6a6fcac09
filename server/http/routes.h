#pragma once

#include <vector>

#include "server/core/frontend.h"
#include "server/http/http_server.h"

namespace sfi {

// /health, /ready and /metrics. They need no API key, since probes and scrapers bring none.
std::vector<HttpRoute> MonitoringRoutes(const Frontend& frontend);

}  // namespace sfi
