#pragma once

namespace sfi {

// From now on each log line is a JSON object. A message that begins "request ID: " gives it its `request_id`.
void LogAsJson();

}  // namespace sfi
