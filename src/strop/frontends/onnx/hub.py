"""Models on the Hugging Face Hub: `hf://org/repo[@revision]/path/model.onnx`."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from strop.errors import ModelError
from strop.extras import how_to_install

SCHEME = "hf://"
_ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?/([^@]*[^@/])(?:@(.+))?")


@dataclass(frozen=True)
class HubFile:
    repository: str
    name: str
    revision: str | None

    @classmethod
    def at(cls, address: str) -> "HubFile":
        """Parse an address. The revision may also follow the file's name."""
        match = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
        if not match or (match[2] and match[4]) or ".." in match[3].split("/"):
            raise ModelError(
                f"{address} names no file. Write it like hf://org/repo/model.onnx or hf://org/repo@v1/model.onnx"
            )
        return cls(match[1], posixpath.normpath(match[3]), unquote(match[2] or match[4] or "") or None)

    def beside(self, location: str, fetched: Path) -> "HubFile":
        """Return another file of the very commit that this one was fetched from."""
        commit = fetched.parents[self.name.count("/")].name
        return HubFile(
            self.repository, posixpath.normpath(posixpath.join(posixpath.dirname(self.name), location)), commit
        )

    def fetch(self) -> Path:
        """Return the file's place in the Hub's own cache, to which it is downloaded if need be."""
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise ModelError(f"hf:// needs huggingface_hub. {how_to_install('hub')}") from None
        try:
            return Path(hf_hub_download(self.repository, self.name, revision=self.revision))
        except errors.GatedRepoError:
            problem = "the repository is gated. Ask for access on its page, and log in with `hf auth login`"
        except errors.RepositoryNotFoundError:
            problem = "there is no such repository. Check its name, or if it is private, log in with `hf auth login`"
        except errors.RevisionNotFoundError:
            problem = f"the repository has no revision {self.revision!r}. Give a branch, a tag or a commit"
        except errors.LocalEntryNotFoundError:
            problem = "it is not in the cache, and the Hub cannot be reached. Check the network and HF_HUB_OFFLINE"
        except errors.EntryNotFoundError:
            problem = "the repository has no such file. Check its path; ONNX files are often under onnx/"
        except Exception as error:  # each of the Hub's HTTP clients has its own exception types
            problem = f"{str(error).strip().partition(chr(10))[0].rstrip('.')}. Check the address and the network"
        raise ModelError(f"cannot fetch {self.name} from {SCHEME}{self.repository}: {problem}")
