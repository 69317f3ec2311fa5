#pragma once

#include "server/http/http_server.h"

namespace paramd::server {

// The web page as one document. It holds nothing about the cluster, so it is also the body of the
// refusal that a person without a token gets, and asks for one.
const HttpResponse& WebPage();

}  // namespace paramd::server
