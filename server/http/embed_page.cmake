# Writes the page's FILES into OUTPUT as the three strings of page_files.h.
foreach(path IN LISTS FILES)
  file(READ "${path}" text)
  get_filename_component(extension "${path}" LAST_EXT)
  string(APPEND "all${extension}" "${text}")
endforeach()
file(WRITE "${OUTPUT}" "#include \"server/http/page_files.h\"

namespace paramd::server {
const char kPageHtml[] = R\"embedded(${all.html})embedded\";
const char kPageStyle[] = R\"embedded(${all.css})embedded\";
const char kPageScript[] = R\"embedded(${all.js})embedded\";
}  // namespace paramd::server
")
