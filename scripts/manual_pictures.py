"""Run the manual's analyses, and put the pictures that they save in docs/images."""

import re
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    for page in sorted((ROOT / "docs").glob("*.md")):
        code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
        if "savefig" in code:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                Path("tests").symlink_to(ROOT / "tests")
                exec(code, {})
                for picture in Path().glob("*.png"):
                    shutil.copy(picture, ROOT / "docs" / "images")


if __name__ == "__main__":
    main()
