// The evidence for a failure: commands that can be copied, and step tables that open at the wrong step.

const COPIED_MILLISECONDS = 2000;

async function copyCommand({ target }) {
  if (!target.matches("button.copy")) return;
  const command = target.closest(".command").querySelector("code");
  try {
    await navigator.clipboard.writeText(command.textContent);
    target.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard.
    getSelection().selectAllChildren(command);
    target.textContent = "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), COPIED_MILLISECONDS);
}

function showWrongStep(root) {
  for (const table of root.querySelectorAll(".steps")) {
    const row = table.querySelector(".blamed");
    if (row) table.scrollTop = row.offsetTop - table.clientHeight / 2;
  }
}

addEventListener("click", copyCommand);
addEventListener("toggle", ({ target }) => showWrongStep(target), true);
