#pragma once

#include <string_view>

// The vocabulary of the generated tasks. A pattern's {slot} stands for one of that slot's choices, which may hold
// slots.
namespace sfi::eval {

struct Slot {
  std::string_view name;
  std::string_view choices;  // separated by '|'
};

inline constexpr Slot kSlots[] = {
    {"digit", "0|1|2|3|4|5|6|7|8|9"},
    {"lead", "1|2|3|4|5|6|7|8|9"},
    {"number", "{lead}{digit}"},
    {"id", "{lead}{digit}{digit}{digit}"},
    {"quality",
     "amber|silver|narrow|hollow|ancient|crooked|gentle|frozen|purple|rusty|quiet|heavy|golden|tiny|bitter|velvet|"
     "copper|distant|wooden|pale|rapid|dusty|bright|northern|broken|green|patient|round|salty|wild|marble|hidden|"
     "yellow|smooth|famous|empty|modern|fragile|sticky|royal|plain|muddy|sharp|enormous|spare|striped|curious|cheap|"
     "damp|elegant|foreign|greasy|humble|ivory|jagged|lonely|musty|noisy|orange|precious|ragged|scarlet|twisted|"
     "woollen"},
    {"thing",
     "heron|kettle|ladder|teapot|lantern|barrel|violin|anchor|basket|mirror|wagon|candle|hammer|blanket|falcon|"
     "clock|saddle|bottle|engine|carpet|trumpet|helmet|rabbit|window|pencil|drum|shovel|ribbon|statue|basin|tiger|"
     "wheel|apple|arrow|badge|balloon|banner|barge|bell|bench|bicycle|boot|bowl|bracelet|brick|broom|bucket|button|"
     "cabinet|cable|camel|camera|canoe|cart|chair|cheese|chimney|cloak|coat|coin|comb|compass|cradle|crown|curtain|"
     "cushion|dagger|desk|diamond|dolphin|donkey|door|dragon|eagle|envelope|feather|fence|fiddle|flag|flute|fork|"
     "fountain|frog|gate|glove|goat|guitar|harp|hat|hook|horse|jacket|jar|jewel|kite|knife|lamp|lemon|letter|lion|"
     "lizard|lock|magnet|map|mask|medal|monkey|moth|nail|necklace|needle|nest|net|oar|onion|organ|oven|owl|paddle|"
     "parrot|pearl|piano|pillow|pipe|pistol|planet|plate|plough|pocket|potato|pump|puppet|puzzle|quilt|radio|raft|"
     "rifle|ring|robot|rocket|rope|rose|sack|sail|salmon|scarf|shell|shield|shirt|skull|sled|snake|sofa|spider|"
     "sponge|spoon|stamp|stool|stove|sword|table|telescope|tent|throne|ticket|tomato|torch|towel|tractor|trophy|"
     "truck|tulip|turtle|umbrella|vase|wallet|whale|whistle|wolf|wrench|yacht|zebra|almond|beetle|biscuit|boat|book|"
     "cake|cannon|carrot|cherry|crystal|deer|duck|egg|fox|grape|hawk|leaf|mushroom|olive|peach|pepper|pigeon|plum|"
     "pumpkin|scroll|shark|sheep|sock|spear|swan|walnut|worm"},
    {"first_name",
     "Ada|Boris|Clara|Dmitri|Elena|Felix|Greta|Hugo|Irene|Jonas|Karen|Leo|Maria|Nadia|Oscar|Paula|Quentin|Rosa|"
     "Simon|Tessa|Umar|Vera|Walter|Xavier|Yusuf|Zoe|Alice|Bruno|Carlos|Diana|Edgar|Fiona|George|Hannah|Ivan|Julia|"
     "Kenji|Laura|Martin|Nora|Omar|Peter|Rachel|Samuel|Thomas|Ursula|Victor|Wendy"},
    {"trade",
     "miller|clerk|mayor|sailor|teacher|nurse|smith|actor|baker|student|judge|pilot|gardener|doctor|printer|poet|"
     "butcher|tailor|farmer|priest|soldier|banker|dentist|hunter|lawyer|merchant|painter|shepherd|singer|weaver|"
     "captain|chemist"},
    {"person", "{first_name}|{first_name} the {trade}|the {trade}|the {trade} from the {place}"},
    {"deed",
     "inspected|repaired|measured|polished|sketched|borrowed|sold|buried|painted|weighed|discovered|wrapped|dropped|"
     "photographed|traded|guarded|carried|ordered|returned|admired|cleaned|counted|delivered|described|examined|"
     "fetched|grabbed|inherited|kicked|labelled|lifted|mended|moved|noticed|offered|packed|praised|pushed|rescued|"
     "scratched|seized|stored|studied|tested|touched|washed|watched|wanted"},
    {"place",
     "harbour|orchard|market|ferry|library|school|quarry|station|chapel|vineyard|bridge|theatre|stable|museum|mill|"
     "lighthouse|hospital|forest|castle|canal|airport|bakery|barn|beach|cave|cellar|cottage|desert|factory|farm|"
     "garden|glacier|hotel|island|kitchen|lake|meadow|monastery|office|palace|prison|river|stadium|temple|tower|"
     "tunnel|valley|workshop"},
    {"near", "behind|beside|inside|near|under|outside|above|opposite"},
    {"time",
     "At dawn|Before the harvest|During the fair|After the flood|In early spring|Late one night|On market day|"
     "That winter|Soon afterwards|Years later|The next morning|Towards noon"},
    {"sentence",
     "{time}, {person} {deed} the {quality} {thing} {near} the {quality} {place}.|"
     "{first_name} {deed} {quality} {thing}s, while {first_name} {deed} one {quality} {thing}.|"
     "It was {person} who {deed} the {quality} {thing} and the {thing}.|"
     "The {thing} from the {place} was too {quality}, so {person} {deed} the {quality} {thing}.|"
     "Nobody at the {place} knew why {person} had {deed} {first_name}'s {thing}.|"
     "When {person} reached the {place}, the {thing} stood {near} some {quality} {thing}."},
    // What surrounds a passage or an id. It has other words and patterns than they do.
    {"staff", "The council|The committee|A visitor|The manager|Our neighbour|The secretary|A volunteer|The treasurer"},
    {"chore", "discussed|reviewed|approved|postponed|questioned|mentioned|revised|accepted|explained"},
    {"matter",
     "annual budget|parking rules|holiday schedule|road works|heating bill|waiting list|new contract|meeting agenda"},
    {"when", "on Monday|on Friday|before lunch|in the afternoon|last week|after the break"},
    {"remark",
     "and there were no objections|although few people came|because it was overdue|as had been agreed|and a vote was "
     "taken"},
    {"routine", "{staff} {chore} the {matter} {when}, {remark}."},
    {"field", "name|value|status|path|mode|level|title|owner"},
    {"verb", "get|set|check|update|reset|read|save|clear"},
    {"boilerplate",
     "self.{verb}_{field}()|self.{field} = self.{verb}_{field}()|self.{verb}_{field}(self.{field})|self.{field} = "
     "None"},
    // The passages to copy.
    {"tale",
     "{first_name} {surname} built a {quality} {thing} out of {thing}s and hid it beneath the {place} for eleven "
     "years.|"
     "Every spring, a {quality} {trade} rowed across to the {place} with {thing}s stacked high upon his {thing}.|"
     "Nobody could say why Captain {surname} had {deed} her {quality} {thing} during a thunderstorm.|"
     "Legend claims that seven {quality} {thing}s still sleep under {surname} {place}, guarded by one {thing}.|"
     "When snow finally buried their {place}, {first_name} swapped two {thing}s for some {quality} {thing}.|"
     "Professor {surname} wrote nine letters about {quality} {thing}s, yet only his {trade} ever replied.|"
     "Children from {surname} would whistle loudly whenever that {quality} {thing} rolled past their {place}.|"
     "Inside its {quality} lid lay a {thing}, three {thing}s, plus directions to Aunt {first_name}'s {place}.|"
     "Thieves once {deed} it by moonlight, but fled after hearing {first_name}'s {quality} {thing} sing.|"
     "To cure hiccups, Doctor {surname} recommends boiling {quality} {thing}s with half an old {thing}.|"
     "Smoke drifted over {surname} {place} while twelve {trade}s danced around their {quality} {thing}.|"
     "Her grandfather, who trained as a {trade}, never travelled without his lucky {thing} or {quality} {thing}.|"
     "By midnight all {thing}s had vanished, leaving just {quality} footprints near {first_name}'s {place}.|"
     "Queen {first_name} offered forty {thing}s to whoever could tame the {quality} {thing} of {surname}.|"
     "Today tourists pay sixpence to stroke this {thing}, which smells faintly like {quality} {thing}s.|"
     "Lightning struck twice, turning {first_name}'s {thing} completely {quality} and frightening every {trade} "
     "nearby."},
    {"measure", "offset|limit|weight|index|margin|score|width|depth|rate|budget|size|price"},
    {"statement",
     "{thing}_{measure} = math.sqrt({thing}.{measure}) * {number}|"
     "{thing}s = sorted({place}.{thing}s, key=len, reverse=True)|"
     "{trade} = max({thing}_{measure}, {lead} + {thing})|"
     "{thing} = {place}[\"{quality}\"].strip().lower()|"
     "logger.warning(\"{first_name} {deed} the {quality} {thing}\")|"
     "assert {thing}_{measure} < {number}, \"{quality} {thing}\"|"
     "{place}.append(({thing}, {trade}.{measure}))|"
     "{thing}s += load_{thing}({place}, retries={lead})|"
     "del {place}_cache[{thing}.{measure}]|"
     "{thing}, {thing} = divmod({trade}_{measure}, {number})|"
     "print(\"found %d {quality} {thing}s\" % count)|"
     "{trade}s = [item for item in {place} if item.{quality}]|"
     "time.sleep({thing}_{measure} / total)|"
     "{thing} = json.loads({trade}.fetch(\"{place}\"))|"
     "os.makedirs(\"/{place}/{thing}s\", exist_ok=True)|"
     "{quality} = isinstance({thing}, dict) and not {trade}|"
     "yield from zip({thing}s, {quality}_{thing}s)|"
     "random.shuffle({place}.{quality}_{thing}s)"},
    {"zh_routine", "{zh_staff}{zh_chore}{zh_matter}。"},
    {"zh_staff", "大家|主任|我们|工人"},
    {"zh_chore", "讨论了|同意了|提出了|通过了"},
    {"zh_matter", "工作计划|会议时间|生产问题|用电方法"},
    {"zh_time", "清晨|傍晚|去年冬天|雨停以后|第二天|午饭前|深夜|秋收时"},
    {"zh_person", "老船长|王医生|小学生|木匠|李老师|邮递员|画家|厨师|守林人|张会计"},
    {"zh_place", "码头|果园|车站|图书馆|山脚下|集市|桥边|仓库|茶馆|学校"},
    {"zh_deed", "修好了|找到了|卖掉了|借走了|擦亮了|画下了|藏起了|买来了"},
    {"zh_quality", "红色的|很旧的|沉重的|小小的|漂亮的|奇怪的|木头的|便宜的"},
    {"zh_thing", "灯笼|雨伞|钟表|椅子|风筝|镜子|水壶|地图|箱子|小船"},
    {"zh_tale",
     "{zh_time}，{zh_person}在{zh_place}{zh_deed}{zh_quality}{zh_thing}。|"
     "听说{zh_place}有只{zh_quality}{zh_thing}，谁也没见过。|"
     "{zh_person}把{zh_thing}送给{zh_person}，然后笑着离开。|"
     "如果明天下雪，就带上{zh_thing}去{zh_place}吧。|"
     "那个{zh_thing}虽然不值钱，却是{zh_person}最心爱之物。|"
     "孩子围着{zh_quality}{zh_thing}唱歌，直到月亮升起。|"
     "从{zh_place}向北走三里，便能看到{zh_person}的花田。|"
     "为什么{zh_thing}里面藏着金鱼？只有{zh_person}知道。"},
    {"zh_family", "张|李|王|刘|陈|杨|赵|周|吴|徐|孙|胡|朱|高|林|何|郭|马|罗|梁|宋|郑|谢|韩|唐|冯|董|萧|程|曹|袁|邓"},
    {"zh_given",
     "伟明|秀兰|建国|晓燕|志强|丽华|文杰|雪梅|海涛|桂英|俊峰|玉珍|永刚|淑芬|天宇|慧敏|国庆|春霞|"
     "德胜|美玲|浩然|雅琴|振东|月娥|子轩|婷婷|家豪|翠萍|立新|思琪|宏远|佳怡|学军|凤仙|鹏飞|欣悦|"
     "光辉|冬青|嘉诚|若曦|金龙|巧云|世昌|梦瑶|卫民|静宜|少康|碧莲|福生|语嫣|耀祖|爱芳|景行|素贞|"
     "铁柱|诗涵|兴旺|映红|博韬|惠君|泽洋|宝珠|元凯|彩虹"},
    {"zh_street",
     "青松|长江|和平|朝阳|文化|解放|迎宾|花园|滨河|中山|复兴|延安|白云|湖南|团结|友谊|银杏|望海|"
     "科技|工农|梧桐|黄河|太湖|幸福"},
    // A thing, and after the sign a description without its words, for which it is the first name to come to mind.
    {"described",
     "umbrella=the thing that keeps the rain off|piano=the musical instrument with black and white keys|"
     "banana=the long yellow fruit|camera=the device that takes photographs|pillow=what a sleeper's head rests on|"
     "hammer=the tool for driving nails|kettle=what boils water for tea|ladder=what you climb to reach a roof|"
     "microscope=what a biologist sees cells with|bicycle=the vehicle with two wheels and pedals|"
     "telescope=the instrument for looking at stars|toothbrush=what cleans your teeth|"
     "scissors=the pair of blades for cutting paper|wallet=what holds banknotes in a pocket|"
     "candle=the wax stick with a wick|mirror=the glass that shows your reflection|"
     "helmet=what protects a rider's skull|compass=the instrument that points north|"
     "thermometer=the instrument that measures temperature|dictionary=the book that defines words|"
     "violin=the small stringed instrument played with a bow|broom=what sweeps the floor|"
     "shovel=the tool for digging|tent=the shelter that campers sleep in|passport=the document for crossing borders|"
     "calendar=what shows the days and months|refrigerator=the appliance that keeps food cold|"
     "crown=what a king wears|anchor=what holds a ship in one spot|parachute=what slows a skydiver's fall|"
     "honey=the sweet food that bees make|carrot=the crunchy root vegetable that rabbits love|"
     "saddle=the seat on a horse|towel=what dries you after a bath|envelope=what a letter is mailed in|"
     "trumpet=the brass instrument with three valves|gloves=what keeps your hands warm|"
     "axe=the tool for chopping wood|kite=the toy that flies on a string|"
     "stethoscope=what a doctor hears heartbeats with|crib=the baby's bed|magnet=what attracts iron|"
     "calculator=the device that does sums|spoon=what soup is eaten with|suitcase=what a traveller packs clothes in|"
     "eraser=what rubs out pencil marks|necklace=the jewellery worn around the throat|"
     "corkscrew=what opens wine bottles"},
    // The records of a tool's results.
    {"capital", "A|B|C|D|E|F|G|H|J|K|L|M|N|P|R|S|T|V|W|X|Z"},
    {"health", "healthy|healthy|healthy|degraded|starting"},
    {"region", "eu-west|eu-north|us-east|us-west|ap-south"},
    {"event",
     "health check passed after {lead} attempts|scaled up because the request queue was growing|"
     "scaled down after a quiet hour|configuration reloaded without a restart|certificate renewed for {number} days|"
     "one replica restarted after running out of memory|slow responses from the database for {number} seconds|"
     "log files rotated and compressed|cache cleared by the nightly job|traffic moved away from a draining node"},
    // Made-up names, which nothing else in a document resembles.
    {"onset",
     "Zor|Quil|Brax|Vel|Kess|Thrum|Jav|Wyn|Plov|Grim|Dax|Fen|Hux|Mor|Nim|Orl|Yar|Skel|Tarn|Ulm|Crev|Lud|Rask|Eld|Ist|"
     "Blen|Drov|Gald|Pex|Snor|Trev|Azz"},
    {"ending",
     "wick|ath|ington|ovski|berg|ini|dale|ford|ez|holm|ard|stein|opolis|ley|ton|ello|ian|worth|oux|sen|ida|mont|ko|"
     "bury|shaw|ucci|ham|ova|field|oth|ash"},
    {"surname", "{onset}{ending}"},
};

}  // namespace sfi::eval
