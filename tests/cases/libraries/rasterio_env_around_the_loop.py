"""Must work: the options of a `rasterio.Env` around the loop hold in workers, and end with it."""

import rasterio

from safeloader import DataLoader


class Tiles:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return str(rasterio.env.get_gdal_config("GDAL_DISABLE_READDIR_ON_OPEN"))


if __name__ == "__main__":
    loader = DataLoader(Tiles(), batch_size=None, num_workers=1)
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"):
        assert list(loader) == ["EMPTY_DIR"]
    assert list(loader) == ["None"]
    print("OK")
