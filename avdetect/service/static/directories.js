// Expands dropped or chosen directories into their media files.
import { session } from "./session.js";

/** The files of one drop, each with its relative path, and the paths that were skipped. */
class FileSelection {
  files = [];
  skippedPaths = [];
  unreadablePaths = [];

  /** Adds a file that was found in a directory, if its name is that of a medium which the model reads. */
  addIfMedia(path, file) {
    const isMacosMetadata = file.name.startsWith("._");
    const hasMediaSuffix = session.model.suffixes.some((suffix) => file.name.toLowerCase().endsWith(suffix));
    if (hasMediaSuffix && !isMacosMetadata) this.files.push({ path, file });
    else this.skippedPaths.push(path);
  }
}

const collator = new Intl.Collator(undefined, { numeric: true });

async function listDirectory(directoryEntry) {
  const reader = directoryEntry.createReader();
  const children = [];
  for (;;) {
    // Each call returns only one batch, of 100 entries in Chromium.
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return children.sort((first, second) => collator.compare(first.name, second.name));
    children.push(...batch);
  }
}

async function addRecursively(selection, fileSystemEntry) {
  const path = fileSystemEntry.fullPath.slice(1);
  try {
    if (fileSystemEntry.isDirectory) {
      for (const child of await listDirectory(fileSystemEntry)) await addRecursively(selection, child);
    } else {
      const file = await new Promise((resolve, reject) => fileSystemEntry.file(resolve, reject));
      selection.addIfMedia(path, file);
    }
  } catch {
    selection.unreadablePaths.push(path);
  }
}

/** Resolves to the FileSelection of a drop. A file that is dropped directly is never skipped. */
export async function collectDroppedFiles(dataTransfer) {
  // The browser clears `dataTransfer` when the event handler first yields.
  const items = [...dataTransfer.items]
    .filter((item) => item.kind === "file")
    .map((item) => ({ fileSystemEntry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const selection = new FileSelection();
  for (const { fileSystemEntry, file } of items) {
    if (fileSystemEntry?.isDirectory) await addRecursively(selection, fileSystemEntry);
    else selection.files.push({ path: file.name, file });
  }
  return selection;
}

/** Returns the FileSelection of a file input, which may select files or a directory. */
export function collectChosenFiles(input) {
  const selection = new FileSelection();
  const files = [...input.files];
  files.sort((first, second) => collator.compare(first.webkitRelativePath, second.webkitRelativePath));
  for (const file of files) {
    if (input.webkitdirectory) selection.addIfMedia(file.webkitRelativePath, file);
    else selection.files.push({ path: file.name, file });
  }
  return selection;
}
