"""Git repositories for tests."""

import subprocess


def git(folder, *words):
    settings = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(
        ["git", *settings, *map(str, words)], cwd=folder, text=True, stderr=subprocess.DEVNULL
    ).strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "add", "--all")
    git(folder, "commit", "--message=work")
    return git(folder, "rev-parse", "HEAD")


def repository(folder, files):
    folder.mkdir()
    git(folder, "init")
    commit(folder, files)
    return folder
