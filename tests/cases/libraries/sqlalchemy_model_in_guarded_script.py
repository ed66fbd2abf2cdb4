"""Must work: a guarded script defines a SQLAlchemy model at its top level, and __getitem__ makes its own engine."""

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
    label: Mapped[int]


class Photos:
    def __init__(self, url):
        self.url = url

    def __len__(self):
        return 2

    def __getitem__(self, i):
        with Session(sqlalchemy.create_engine(self.url, poolclass=sqlalchemy.NullPool)) as session:
            return session.get(Photo, i).label


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tmp:
        url = f"sqlite:///{Path(tmp, 'photos.db')}"
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        Base.metadata.create_all(engine)
        with Session(engine) as session, session.begin():
            session.add_all([Photo(id=0, label=5), Photo(id=1, label=8)])
        got = next(iter(DataLoader(Photos(url), batch_size=2, num_workers=1))).tolist()
    assert got == [5, 8], got
    print("OK")
