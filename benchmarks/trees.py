"""The peers for tables: CatBoost with its defaults, and LightGBM stopping early."""

import numpy as np
import pandas as pd


def preprocess(train: pd.DataFrame, test: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """What a careful user does first: categories are marked, and a date becomes its time, weekday and hour."""
    both = pd.concat([train, test], ignore_index=True)
    for name in both.select_dtypes(exclude=["number", "bool"]):
        dates = pd.to_datetime(both[name], format="ISO8601", errors="coerce")
        if dates.notna().mean() > 0.9:
            both[name] = (dates - dates.min()).dt.total_seconds()
            both[f"{name} weekday"] = dates.dt.weekday
            both[f"{name} hour"] = dates.dt.hour
        else:
            both[name] = both[name].fillna("gap").astype(str).astype("category")
    both.columns = [f"c{index}" for index in range(both.shape[1])]  # LightGBM refuses some names
    return both[: len(train)], both[len(train) :]


def catboost(x: pd.DataFrame, y: np.ndarray, test: pd.DataFrame, is_classification: bool) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if is_classification else CatBoostRegressor
    model = kind(verbose=False, allow_writing_files=False, cat_features=list(x.select_dtypes("category"))).fit(x, y)
    return np.asarray(model.predict_proba(test) if is_classification else model.predict(test))


def lightgbm(x: pd.DataFrame, y: np.ndarray, test: pd.DataFrame, is_classification: bool) -> np.ndarray:
    import lightgbm as lgb
    from sklearn.model_selection import train_test_split

    x, x_valid, y, y_valid = train_test_split(
        x, y, test_size=0.15, random_state=0, stratify=y if is_classification else None
    )
    model = (lgb.LGBMClassifier if is_classification else lgb.LGBMRegressor)(
        n_estimators=5000, learning_rate=0.05, verbose=-1
    )
    model.fit(x, y, eval_set=[(x_valid, y_valid)], callbacks=[lgb.early_stopping(50, verbose=False)])
    return np.asarray(model.predict_proba(test) if is_classification else model.predict(test))
