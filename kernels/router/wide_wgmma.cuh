// The widths of wgmma from 168 to 256, which only the router's split and tiled kernels use.
#pragma once

#include "common/wgmma.cuh"

namespace moe_gate {

#define MOE_SUMS_168 MOE_SUMS_160, MOE_FOUR_SUMS(80)
#define MOE_SUMS_176 MOE_SUMS_168, MOE_FOUR_SUMS(84)
#define MOE_SUMS_184 MOE_SUMS_176, MOE_FOUR_SUMS(88)
#define MOE_SUMS_192 MOE_SUMS_184, MOE_FOUR_SUMS(92)
#define MOE_SUMS_200 MOE_SUMS_192, MOE_FOUR_SUMS(96)
#define MOE_SUMS_208 MOE_SUMS_200, MOE_FOUR_SUMS(100)
#define MOE_SUMS_216 MOE_SUMS_208, MOE_FOUR_SUMS(104)
#define MOE_SUMS_224 MOE_SUMS_216, MOE_FOUR_SUMS(108)
#define MOE_SUMS_232 MOE_SUMS_224, MOE_FOUR_SUMS(112)
#define MOE_SUMS_240 MOE_SUMS_232, MOE_FOUR_SUMS(116)
#define MOE_SUMS_248 MOE_SUMS_240, MOE_FOUR_SUMS(120)
#define MOE_SUMS_256 MOE_SUMS_248, MOE_FOUR_SUMS(124)
#define MOE_SUM_NAMES_168 MOE_SUM_NAMES_160 ", %80, %81, %82, %83"
#define MOE_SUM_NAMES_176 MOE_SUM_NAMES_168 ", %84, %85, %86, %87"
#define MOE_SUM_NAMES_184 MOE_SUM_NAMES_176 ", %88, %89, %90, %91"
#define MOE_SUM_NAMES_192 MOE_SUM_NAMES_184 ", %92, %93, %94, %95"
#define MOE_SUM_NAMES_200 MOE_SUM_NAMES_192 ", %96, %97, %98, %99"
#define MOE_SUM_NAMES_208 MOE_SUM_NAMES_200 ", %100, %101, %102, %103"
#define MOE_SUM_NAMES_216 MOE_SUM_NAMES_208 ", %104, %105, %106, %107"
#define MOE_SUM_NAMES_224 MOE_SUM_NAMES_216 ", %108, %109, %110, %111"
#define MOE_SUM_NAMES_232 MOE_SUM_NAMES_224 ", %112, %113, %114, %115"
#define MOE_SUM_NAMES_240 MOE_SUM_NAMES_232 ", %116, %117, %118, %119"
#define MOE_SUM_NAMES_248 MOE_SUM_NAMES_240 ", %120, %121, %122, %123"
#define MOE_SUM_NAMES_256 MOE_SUM_NAMES_248 ", %124, %125, %126, %127"
MOE_WGMMA(168, "%84", "%85", "%86", "%87", "%88", "%89", "%90")
MOE_WGMMA(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
MOE_WGMMA(184, "%92", "%93", "%94", "%95", "%96", "%97", "%98")
MOE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
MOE_WGMMA(200, "%100", "%101", "%102", "%103", "%104", "%105", "%106")
MOE_WGMMA(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
MOE_WGMMA(216, "%108", "%109", "%110", "%111", "%112", "%113", "%114")
MOE_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
MOE_WGMMA(232, "%116", "%117", "%118", "%119", "%120", "%121", "%122")
MOE_WGMMA(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126")
MOE_WGMMA(248, "%124", "%125", "%126", "%127", "%128", "%129", "%130")
MOE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

}  // namespace moe_gate
