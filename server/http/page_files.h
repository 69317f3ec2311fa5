#pragma once

// The files in page/, by kind. embed_page.cmake defines them.
namespace paramd::server {

extern const char kPageHtml[];
extern const char kPageStyle[];
extern const char kPageScript[];

}  // namespace paramd::server
