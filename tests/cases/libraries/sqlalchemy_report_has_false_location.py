"""Must work, or give only real lines: a script without a main guard reads a SQLAlchemy model through an engine on the dataset."""

import re
import tempfile
from pathlib import Path

import sqlalchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from safeloader import DataLoader


class Base(DeclarativeBase):
    pass


class Photo(Base):
    __tablename__ = "photos"
    id: Mapped[int] = mapped_column(primary_key=True)


class Photos:
    def __init__(self, path):
        self.engine = sqlalchemy.create_engine(f"sqlite:///{path}", poolclass=sqlalchemy.NullPool)
        Base.metadata.create_all(self.engine)

    def __len__(self):
        return 1

    def __getitem__(self, i):
        with Session(self.engine) as session:
            return session.query(Photo).count()


with tempfile.TemporaryDirectory() as tmp:
    try:
        got = next(iter(DataLoader(Photos(Path(tmp, "photos.db")), num_workers=1))).item()
    except Exception as error:
        places = set(re.findall(r"^  (\S.*?):(\d+)(?:, in .*)?$", str(error), re.MULTILINE))
        wrong = [place for place in places if Path(place[0]).name != Path(__file__).name]
        assert places and not wrong, f"the report points at {wrong or 'no line'}"
    else:
        assert got == 0, got
print("OK")
