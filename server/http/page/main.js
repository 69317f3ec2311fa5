
// Chooses the view, and asks for a token when the server does.

const jobsView = new JobsView();
const explorer = new Explorer();

function showOnly(view) {
  for (const id of ["sign-in", "jobs", "explorer"]) byId(id).hidden = id !== view;
  for (const id of ["jobs", "explorer"]) {
    byId(`tab-${id}`).removeAttribute("aria-current");
    if (id === view) byId(`tab-${id}`).setAttribute("aria-current", "page");
  }
  byId("sign-out").hidden = !memory[TOKEN_KEY];
}

function route() {
  const [view, name = ""] = location.hash.slice(1).split("/");
  if (view === "explorer") {
    showOnly("explorer");
    return explorer.show();
  }
  showOnly("jobs");
  try {
    jobsView.show(decodeURIComponent(name));
  } catch {
    jobsView.show(name);
  }
}

function askForToken(complaint) {
  if (!byId("sign-in").hidden) return;
  const lacksCertificate = complaint.includes("certificate");
  byId("sign-in-fault").textContent = lacksCertificate
    ? "This server wants a client certificate. Import one into the browser, and open the page again."
    : memory[TOKEN_KEY] ? "The server does not accept that token." : "";
  delete memory[TOKEN_KEY];
  showOnly("sign-in");
  byId("token").focus();
}

byId("sign-in-form").onsubmit = (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  if (!/^[!-~]+$/.test(token)) {
    byId("sign-in-fault").textContent = "A token is printable ASCII without spaces.";
    return;
  }
  memory[TOKEN_KEY] = token;
  byId("token").value = "";
  route();
};
byId("sign-out").onclick = () => {
  delete memory[TOKEN_KEY];
  location.reload();
};
window.onhashchange = route;
route();
jobsView.poll();
